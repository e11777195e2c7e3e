_target_: lightning_pastacc.experiments.drift.contrast
_partial_: true
loss: 0.01  # of what is left, with each update
