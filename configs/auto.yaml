# The default: medtta adapt INPUT --out RUN --config configs/auto.yaml
method: auto
auto:
  steps: 60             # Self-training steps of 4 pictures for a full sample; fewer for a small one, and 0 for none
