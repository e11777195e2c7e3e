_target_: lightning_pastacc.experiments.models.cnn
batch_norm: true
