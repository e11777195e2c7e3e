_target_: lightning_pastacc.Gate
max_drop: 0.01
max_class_drop: null
max_total_drop: null
confidence: 0.95
rollback: true
