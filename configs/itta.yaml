# ITTA at test time. These are the defaults. Its source training is `itta_epochs` in train_default.yaml.
method: itta
itta:
  learning_rate: 0.001  # SGD on the adaptive blocks
  learned_loss: true    # Use the model's f_w where it has one; false gives the variant without it
