# For a model whose weights must not change: medtta adapt INPUT --out RUN --config configs/input.yaml
method: input
input:
  steps: 40             # Of four pictures each, for a sample of 32
