"""The runner inside MONAI pipelines."""
