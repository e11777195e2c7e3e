_target_: lightning_pastacc.experiments.backbones.from_torchvision
name: vgg16
activation: ReLU
