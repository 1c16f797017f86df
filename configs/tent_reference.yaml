# TENT as published, with no safeguards. For comparison only: on a long stream it collapses.
method: tent
mixed_precision: false
tent:
  statistics: image
  learning_rate: 0.001
  reliable_only: false
  balanced: false
  guide: false
  restore: 0.0
