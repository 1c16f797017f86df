"""What medtta knows of chests: the reference network, the view check and post-processing."""
