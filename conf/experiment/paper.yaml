# @package _global_
# pastacc -m experiment=paper
defaults:
  - compare
  - _self_

hydra:
  sweeper:
    params:
      data: mnist,fashion_mnist,gtsrb
      model: mlp,cnn
