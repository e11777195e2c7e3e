_target_: lightning_pastacc.experiments.data.torchvision_images
kind: CIFAR10
root: ${data_root}
size: 32
