_target_: lightning_pastacc.experiments.backbones.from_torchvision
name: resnet50
activation: ReLU
