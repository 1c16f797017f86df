# SAR. These are the defaults. It also takes every setting in tent.yaml.
method: sar
sar:
  learning_rate: 0.05   # SGD with momentum 0.9
  rho: 0.05             # How far uphill the second gradient is taken
  frozen_top: 0.25      # The share of normalisation layers, from the last, that stay frozen
  collapse_dice: 0.85   # Reset when the running Dice against the source weights' masks falls below this
  restore: 0.0
