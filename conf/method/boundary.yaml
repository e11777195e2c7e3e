_target_: lightning_pastacc.Boundary
window: 100
