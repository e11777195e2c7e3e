_target_: lightning_pastacc.experiments.data.torchvision_images
kind: GTSRB
root: ${data_root}
size: 32
