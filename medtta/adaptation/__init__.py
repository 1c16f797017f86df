"""The adaptation methods, one a file. They see tensors, never files."""
