"""What several packages know about radiographs, on arrays and tensors."""
