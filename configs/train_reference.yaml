# The shipped network's first stage. docs/model-card.md gives the commands; train_default.yaml explains the other settings.
network:
  _target_: medtta.TIGUNetPlusPlus
  encoder: convnext_atto
  channels: [32, 40, 64, 96]
  out_channels: 5                       # A sigmoid for each class. One channel more would be a softmax
pretrained: timm/convnext_atto.d2_in1k  # The encoder's weights: a Hugging Face repository, or its model.safetensors
classes:                                # In channel order, each with its weight in the loss. The lungs come first
  lung: 4
  right lung: 0.3                       # In a mirrored picture, classes named right and left change places
  left lung: 0.3
  heart: 1
  lung including behind the heart: 1
sets:                                   # Folders under --data. --teacher labels whatever a set leaves unlabelled
  - images: wingspan/images
    repeats: 1.6                        # How often each radiograph is shown in an epoch
    labels:
      lung: {masks: wingspan/masks, exclude: wingspan/heart}  # A few of these masks run over the heart
      right lung: {masks: wingspan/right_lung, exclude: wingspan/heart}
      left lung: {masks: wingspan/left_lung, exclude: wingspan/heart}
      heart: {masks: wingspan/heart}
      lung including behind the heart: {masks: wingspan/masks, ignore: wingspan/heart}
  - images: guangzhou/images
    repeats: 0.45
    labels:
      lung: {masks: guangzhou/masks, ignore: guangzhou/ignore}  # Ignored pixels count as unlabelled
      lung including behind the heart: {masks: guangzhou/masks}
  - images: nih/images
size: 256
epochs: 32
learning_rate: 0.003
pretrained_learning_rate: 0.0005
itta_epochs: 1
itta_share: 0.15                        # The part of the data that each of ITTA's epochs sees
itta_learning_rate: 0.000003
validation_share: 0.05
