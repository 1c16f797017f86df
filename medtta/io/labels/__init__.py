"""Finding the label of each radiograph, and reading it as its author meant it."""
