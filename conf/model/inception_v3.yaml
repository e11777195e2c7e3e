_target_: lightning_pastacc.experiments.backbones.from_torchvision
name: inception_v3
activation: ReLU
min_size: 75
aux_logits: false
init_weights: true
