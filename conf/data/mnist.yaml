_target_: lightning_pastacc.experiments.data.torchvision_images
kind: MNIST
root: ${data_root}
size: 28
