# The teacher that labels pictures for configs/train_reference.yaml, which explains the settings.
network:
  _target_: medtta.DinoSegmenter
  out_channels: 5
pretrained: facebook/dinov2-small
classes: {lung: 3, right lung: 0.5, left lung: 0.5, heart: 1.5, lung including behind the heart: 1}
sets:
  - images: wingspan/images
    repeats: 3.5
    labels:
      lung: {masks: wingspan/masks, exclude: wingspan/heart}
      right lung: {masks: wingspan/right_lung, exclude: wingspan/heart}
      left lung: {masks: wingspan/left_lung, exclude: wingspan/heart}
      heart: {masks: wingspan/heart}
      lung including behind the heart: {masks: wingspan/masks, ignore: wingspan/heart}
  - images: guangzhou/images
    repeats: 0.7
    labels:
      lung: {masks: guangzhou/masks, ignore: guangzhou/ignore}
      lung including behind the heart: {masks: guangzhou/masks}
guide: false
size: 224
epochs: 6
learning_rate: 0.003
pretrained_learning_rate: 0.00007
validation_share: 0.05
