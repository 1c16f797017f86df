# ITTA at test time. These are the defaults. Its source training is `itta_epochs` in train_default.yaml.
method: itta
itta:
  learned_loss: true           # Use the model's f_w where it has one; false gives the variant without it
  learning_rate: 0.02          # The length of each gradient step on the adaptive blocks
  plain_learning_rate: 0.002   # The same without f_w, where nothing has aligned the loss with the task
  pull: 0.05                   # After a step the blocks move this share of the way back to the identity
