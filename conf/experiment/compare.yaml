# @package _global_
# Score all three methods on one training run, with enough probe draws to judge their intervals.
rivals: [boundary, gradsum]
draws: 7
time_test_every: 10
