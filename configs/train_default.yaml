# A small network, trained from nothing on --images and --labels. train_reference.yaml shows what more a recipe can do.
network:                     # Any 2D MONAI network with 1 or 2 output channels, written as in a bundle
  _target_: medtta.TIGUNetPlusPlus
  channels: [16, 32, 64, 112, 176]
  norm: batch
guide: true                  # Give the network the threshold prior as a second input channel
size: 256                    # Radiographs are squashed to this square
epochs: 200
batch_size: 8
learning_rate: 0.002         # AdamW's peak, after a short warm-up and before a cosine decay
weight_decay: 0.05
strong_augmentation: true    # false: small changes of shape only
itta_epochs: 3               # A closing fine-tune that trains ITTA's f_w; each costs about six plain epochs
itta_learning_rate: 0.00003
validation_share: 0.15       # Held out to choose the epoch, unless --val-images is given
seed: 0
