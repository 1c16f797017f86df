# The default: medtta adapt INPUT --out RUN --config configs/auto.yaml
method: auto
auto:
  steps: 200            # Fine-tuning steps of one picture, for a sample of 32. With 0, pictures are only framed
