# pastacc-profile: train a grid, score forecasts of final accuracy, and rank new candidates. See docs/profiling.md.
defaults:
  - profile_base
  - data: digits
  - model: mlp
  - grid: default
  - _self_

task: forecast
candidates: {}  # lists that replace the grid's, as in '+candidates.optimizer.lr=[0.002,0.02]'
budget: 0.15  # the share of their epochs that the candidates train
check: false  # also train the candidates to the end, to see how good the pick was

percents: [5, 10, 25, 50, 75, 100]
folds: 10
confidence: 0.95
