_target_: lightning_pastacc.experiments.models.mlp
hidden: 1000
