"""Networks, and loading a model with its preprocessing."""
