# ITTA as published: plain SGD on the consistency loss, with the adaptive blocks on both sides. For comparison only.
# One departure can't be switched off: MixStyle's statistics are jittered, since mixing a batch of one changes nothing.
method: itta
itta:
  style: mixed
  fixed_target: false
  fixed_length: false
  learning_rate: 0.001
  plain_learning_rate: 0.001
  pull: 0.0
