"""Draws the step Δ of each of a trained scan's four directions over a photograph."""

from pathlib import Path

import torch
from matplotlib import colormaps

import scanfuse as sf
from scanfuse.data import images

photo = images.read_image(Path(__file__).with_name("seeding_4k.jpg"))
x = images.bicubic(photo.rgb(), (225, 400))

model, inputs = sf.load("mambasr-tiny").requires_grad_(False), []
layer = next(module for module in model.modules() if isinstance(module, sf.nn.SS2D))
with layer.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)):
    model.features(x)

steps = layer.inspect(*inputs).delta[0].mean(1)  # (4, H, W), the mean over the channels

panels = []
for name, step in zip(["rows", "columns", "rows back", "columns back"], steps, strict=True):
    low, high = step.quantile(0.01), step.quantile(0.99)
    heat = torch.from_numpy(colormaps["inferno"](((step - low) / (high - low)).numpy()))
    panels.append(0.3 * x + 0.7 * heat[..., :3].movedim(-1, 0).float())
    print(f"{name}: Δ from {low:.3f} (dark) to {high:.3f} (bright)")
sheet = torch.cat([torch.cat(panels[:2], 3), torch.cat(panels[2:], 3)], 2)
images.write_image(photo.with_pixels(sheet), "out/steps.png")
