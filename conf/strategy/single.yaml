strategy: auto
devices: 1
