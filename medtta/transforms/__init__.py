"""The MONAI transforms that a model's preprocessing may name."""
