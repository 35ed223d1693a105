"""Clusters the colours of a photograph, and draws each pixel's cluster over it."""

from pathlib import Path

import torch

import scanfuse as sf
from scanfuse.data import images

photo = images.read_image(Path(__file__).with_name("seeding_4k.jpg"))
x = images.bicubic(photo.rgb(), (360, 640))

centroids, assignment = sf.cluster_aggregate(
    x - x.mean((2, 3), keepdim=True), 4.0, 0.0, centroids=(2, 3)
)

palette = torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1.0]])
tint = sf.cluster_diffuse(palette[None, None, None], assignment)
images.write_image(photo.with_pixels(0.7 * x + 0.3 * tint), "out/clusters.png")
print("pixels per cluster:", assignment.indices.flatten().bincount().tolist())
