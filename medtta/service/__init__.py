"""`medtta serve`: radiographs from a PACS or a folder, one at a time, and their results back."""
