# @package _global_
# The past is 600 to 900 samples, so the budget must be small for the estimate to be a real one.
updates: 30
budget: 200
fine_tune: {lr: 1e-3}
