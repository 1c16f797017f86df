# TENT with its safeguards. These are the defaults; tent_reference.yaml has the paper's settings.
method: tent
tent:
  statistics: blend       # And scanner_share, image_share and momentum, as in adabn.yaml
  learning_rate: 0.001    # Adam
  reliable_only: true     # Learn only from pixels whose entropy is under E0 = 0.4 ln C
  weighted: false         # Weigh each pixel by exp(E0 - entropy)
  balanced: true          # Average entropy equally over lung and background
  guide: true             # Let the threshold prior choose the pixels to trust, and push lung out of the air
  information: 0.0        # Weight of information maximisation, which pulls the lungs towards half of the picture
  class_ratio: 0.0        # Weight of the divergence from source_lung_share
  source_lung_share: 0.25
  restore: 0.01           # After a step, each adapted value returns to the source's with this probability
