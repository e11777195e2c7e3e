# What profile.yaml and profile_rank.yaml share.
defaults:
  - trainer: default
  - _self_

data_root: data
seed: 0
records: outputs/profiles  # a run that has a record here is not trained again

optimizer:
  _target_: torch.optim.Adam
  lr: 1e-3

training:
  epochs: 40
  batch_size: 128
  patience: null  # stop after so many epochs without a better validation accuracy
  train_samples: null  # a random subset; null is all
  test_samples: null  # half for validation, half for the final accuracy

hydra:  # other libraries would repeat their notes for every run
  job_logging: {root: {level: WARNING}}
  verbose: lightning_pastacc
