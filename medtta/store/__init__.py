"""What is kept on disk: run folders, journals, states, and their migrations."""
