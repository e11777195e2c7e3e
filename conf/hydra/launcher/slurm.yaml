# pastacc -m hydra/launcher=slurm hydra.launcher.partition=NAME ...   (needs the `launchers` extra)
defaults:
  - submitit_slurm

timeout_min: 240
nodes: ${oc.select:strategy.num_nodes,1}
tasks_per_node: ${strategy.devices}
gpus_per_node: ${strategy.devices}
cpus_per_task: 4
mem_gb: 16
