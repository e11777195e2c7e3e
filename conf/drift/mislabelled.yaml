_target_: lightning_pastacc.experiments.drift.mislabelled
_partial_: true
every: 10
share: 1.0
