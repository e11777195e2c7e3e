_target_: lightning_pastacc.GradSum
window: 100
