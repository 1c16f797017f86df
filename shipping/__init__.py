"""How the shipped weights are finished. None of this is in the wheel; docs/model-card.md has the commands."""
