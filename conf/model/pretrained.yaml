# Needs timm. The weights come from the Hugging Face Hub.
_target_: lightning_pastacc.experiments.backbones.pretrained
name: resnet18.a1_in1k
min_size: 32  # smaller images are enlarged
activation: ReLU
