"""Cluster aggregation and score diffusion."""
