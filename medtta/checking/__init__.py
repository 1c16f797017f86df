"""Whether a model's settings are right: by trying it on a few chests, against the reference."""
