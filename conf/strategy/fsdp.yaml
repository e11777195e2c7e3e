strategy: fsdp
devices: 2
num_nodes: 1
