"""A person's decisions on a run, from a page on this machine or from a script."""
