"""MONAI transforms, each beside its dictionary wrapper."""
