# ITTA at test time. These are the defaults; itta_reference.yaml has the paper's. `itta_epochs` in a recipe trains f_w.
method: itta
itta:
  learned_loss: true          # Use the model's f_w where it has one; false gives the variant without it
  loss: consistency           # Or entropy, as in the paper's ablation
  style: source               # The second style: the source's, where BatchNorm remembers it; or always mixed, by MixStyle
  fixed_target: true          # The restyled features bypass the adaptive blocks, so erasing features can't lower the loss
  fixed_length: true          # Each step is as long as the learning rate, whatever the gradient's scale
  learning_rate: 0.05
  plain_learning_rate: 0.05   # The same, for a model without f_w
  pull: 0.02                  # After a step the blocks move this share of the way back to the identity
