defaults:
  - _self_
  - data: digits
  - model: mlp
  - method: probe
  - drift: none
  - gate: none
  - trainer: default
  - strategy: single
  - logger: default
  - optional schedule: ${data}
  - experiment: null

seed: 0
data_root: data

updates: 100
past: null        # size of Dataset 0's test part; training samples make up what the test set lacks
batch_size: 50
test_batch_size: 256
optimizer: {_target_: torch.optim.Adam, _partial_: true, fused: true}
initial: {epochs: 10, lr: 1e-3}
fine_tune: {epochs: 3, lr: 1e-4}
retry: []         # settings to try in turn after a rollback, such as [{lr: 1e-5}, {lr: 1e-5, epochs: 1}]

budget: 2000      # forward passes, for the probe and for the random subsample that it is scored against
verify_every: 1
every_n_train_steps: null
dirpath: null
rivals: []        # more methods to score on the same training run
draws: 1          # probe estimates for each update
time_test_every: 0  # time trainer.test at every k-th update, as well as at the last
metric: rmse      # returned to sweepers: a score of the method, or accuracy

hydra:
  sweep:
    subdir: ${hydra.job.num}_${hydra:runtime.choices.data}_${hydra:runtime.choices.model}
