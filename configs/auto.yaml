# The default: medtta adapt INPUT --out RUN --config configs/auto.yaml
method: auto
auto:
  steps: 160            # Fine-tuning steps of two pictures, for a sample of 32. With 0, pictures are only framed
