# A MONAI network of another kind (GroupNorm, sigmoid), lightly trained.
network:
  _target_: SegResNet
  spatial_dims: 2
  in_channels: 1
  out_channels: 1
  init_filters: 8
  blocks_down: [1, 1, 2, 2, 2]
  blocks_up: [1, 1, 1, 1]
guide: false
size: 128
epochs: 15
strong_augmentation: false
