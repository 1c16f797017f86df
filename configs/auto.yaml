# The default: medtta adapt INPUT --out RUN --config configs/auto.yaml
method: auto
auto:
  steps: 200            # Fine-tuning steps of one picture, for a sample of 32. With 0, pictures are only framed
  input_steps: 40       # Steps of four pictures that fit the input, for a model with any class other than lung
