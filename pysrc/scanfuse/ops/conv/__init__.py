"""Convolutions, with what the models put around them."""
