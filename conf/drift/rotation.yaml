_target_: lightning_pastacc.experiments.drift.rotation
_partial_: true
degrees: 0.6  # more with each update
