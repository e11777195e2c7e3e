_target_: lightning_pastacc.experiments.backbones.from_torchvision
name: efficientnet_b0
activation: ReLU
