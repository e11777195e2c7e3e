_target_: lightning_pastacc.experiments.models.RowGRU
