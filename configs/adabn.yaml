# AdaBN: BatchNorm with the target's statistics. These are the defaults.
method: adabn
adabn:
  statistics: blend     # image, scanner, or blend
  scanner_share: 0.15   # In a blend; the source's statistics make up the rest
  image_share: 0.7
  momentum: 0.05        # Of the scanner's running average, which is a plain mean until that is slower
