# pastacc-profile -cn profile_rank: rank models on each data set, and compare the rankings. See docs/profiling.md.
defaults:
  - profile_base
  - _self_

task: rank
datasets: [digits, mnist, fashion_mnist, gtsrb]  # options of the group data, or entries of named
models: [mlp, cnn, cnn_bn]  # options of the group model, or entries of named
named: {}  # as in: +data@named.crops=image_folder named.crops.path=DIR
base: null  # the first data set
groups: {}  # as in: '+groups.handwriting=[digits,mnist]'

training:
  epochs: 100
  patience: 10

scores:  # a CSV of dataset, candidate and score, in place of training
  path: null
  best: null  # highest or lowest; may stay null for a column named score or accuracy
  header: null
  decimal: null
