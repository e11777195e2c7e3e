defaults:
  - default
  - _self_

precision: bf16-mixed
