"""Synthetic chest phantoms and the sample export made of them."""
