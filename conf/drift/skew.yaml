_target_: lightning_pastacc.experiments.drift.skew
_partial_: true
keep: 0.2  # of the classes that are out of season
