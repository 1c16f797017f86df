"""What people read of a run: its page, with the viewer, and its tables."""
