defaults:
  - csv
  - tensorboard
