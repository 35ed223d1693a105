"""Runs a model on pictures: upscale, restore and evaluate."""
