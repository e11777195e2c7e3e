strategy:
  _target_: lightning.pytorch.strategies.ModelParallelStrategy
  data_parallel_size: ${strategy.devices}
  tensor_parallel_size: 1
devices: 2
num_nodes: 1
