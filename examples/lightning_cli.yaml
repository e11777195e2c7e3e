seed_everything: 0
trainer:
  max_epochs: 3
  devices: 1
  callbacks:
    - class_path: lightning_pastacc.PastAccuracyMonitor
      init_args:
        past:
          class_path: quickstart.DigitRows
          init_args: {start: 900, stop: 1797}
        method:
          class_path: lightning_pastacc.Probe
          init_args: {budget: 300}
        gate: {max_drop: 0.01, rollback: true}
