_target_: lightning_pastacc.experiments.data.torchvision_images
kind: CIFAR100
root: ${data_root}
size: 32
