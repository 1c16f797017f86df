"""A user's model behind one interface: formats, trust, preprocessing and classes."""
