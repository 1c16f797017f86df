# SAR as published, with none of our additions. For comparison only.
method: sar
sar:
  statistics: image
  learning_rate: 0.00025   # The paper's, for batches of 64 pictures. Here the batch is one picture's pixels
  rho: 0.05
  frozen_top: 0.25
  reliable_only: true
  balanced: false
  guide: false
  restore: 0.0
  collapse_dice: 0.0       # Never reset. With two classes the paper's rule resets after every step, which leaves AdaBN
