strategy: ddp
devices: 2
num_nodes: 1
