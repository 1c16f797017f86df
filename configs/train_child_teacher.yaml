# Knows one convention alone, so it applies that to every patient. See configs/train_conventions.yaml.
network:
  _target_: medtta.TIGUNetPlusPlus
  encoder: convnext_atto
  channels: [32, 40, 64, 96]
  out_channels: 1
pretrained: timm/convnext_atto.d2_in1k
size: 160
learning_rate: 0.003
validation_share: 0.05
epochs: 4
classes: {lung including behind the heart: 1}
sets:
  - images: guangzhou/images
    repeats: 1.15
    labels:
      lung including behind the heart: {masks: guangzhou/masks}
