"""Cluster aggregation, score diffusion, and what feeds the scan over centroids."""
