# 120 configurations. A grid has the shape of the config, with a list wherever a setting varies.
optimizer:
  _target_: [torch.optim.SGD, torch.optim.Adagrad, torch.optim.RMSprop, torch.optim.Adam]
  lr: [3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1, 1.0]
model:
  activation: [ReLU, Tanh, Sigmoid]
