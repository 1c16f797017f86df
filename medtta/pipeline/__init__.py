"""A run, from input folder to run folder."""
