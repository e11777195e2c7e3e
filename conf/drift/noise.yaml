_target_: lightning_pastacc.experiments.drift.noise
_partial_: true
deviation: 0.003  # more with each update
