"""Shrinks a crop of a photograph by 4, and enlarges it with bicubic and with mambasr-tiny."""

from pathlib import Path

import torch

import scanfuse as sf
from scanfuse.data import images

photo = images.read_image(Path(__file__).with_name("seeding_4k.jpg"))
original = images.bicubic(photo.rgb(), (1080, 1920))[..., 300:580, 520:800]
images.write_image(photo.with_pixels(images.bicubic(original, (70, 70))), "out/small.png")

sf.upscale("out/small.png", "out/large.png", scale=4, force=True)

small, large = (images.read_image(f"out/{name}.png").rgb() for name in ("small", "large"))
panels = torch.cat([images.bicubic(small, (280, 280)), large, original], 3)
images.write_image(photo.with_pixels(panels), "out/upscale.png")
print("out/upscale.png shows bicubic, mambasr-tiny and the original")
