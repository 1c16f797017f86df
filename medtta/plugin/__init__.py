"""The engine inside MONAI pipelines."""
