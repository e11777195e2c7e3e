_target_: lightning_pastacc.Probe
budget: ${budget}
tolerance: null
