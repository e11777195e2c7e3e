strategy: ddp_spawn
devices: 2
num_nodes: 1
