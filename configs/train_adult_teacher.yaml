# Knows one convention alone, so it applies that to every patient. See configs/train_conventions.yaml.
network:
  _target_: medtta.TIGUNetPlusPlus
  encoder: convnext_atto
  channels: [32, 40, 64, 96]
  out_channels: 4
pretrained: timm/convnext_atto.d2_in1k
size: 160
learning_rate: 0.003
validation_share: 0.05
epochs: 2
classes: {lung: 2, right lung: 0.3, left lung: 0.3, heart: 1.5}
sets:
  - images: wingspan/images
    repeats: 10
    labels:
      lung: {masks: wingspan/masks, exclude: wingspan/heart}
      right lung: {masks: wingspan/right_lung, exclude: wingspan/heart}
      left lung: {masks: wingspan/left_lung, exclude: wingspan/heart}
      heart: {masks: wingspan/heart}
