"""Source training."""
