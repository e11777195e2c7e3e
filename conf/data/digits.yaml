_target_: lightning_pastacc.experiments.data.digits
