"""Writes a model as an ONNX file that takes any batch and size, and checks it in onnxruntime."""

import copy
import importlib.util
import logging
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scanfuse.data import files
from scanfuse.dispatch.torch_private import assume
from scanfuse.inference.running import Weights, model_from
from scanfuse.models import MambaSR

TOLERANCE = 1e-4
TRACED_SHAPE = 2, 3, 26, 43
CHECKED_SHAPES = (1, 3, 21, 34), (3, 3, 16, 9), (1, 3, 40, 24)


@dataclass
class Export:
    path: str
    bytes: int
    inputs: list[str]
    errors: list[float]  # ‖file's result − ours‖ / ‖ours‖, at sizes that it was not traced at


class _ToSize(nn.Module):
    def __init__(self, model: MambaSR) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor, size: Tensor) -> Tensor:
        height, width = size.tolist()
        for side in (height, width):
            assume(side >= 1)
        return self.model(image, size=(height, width))


def _inputs(model: nn.Module, shape: tuple[int, ...]) -> dict[str, Tensor]:
    image = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    size = torch.tensor([3 * shape[2] - 5, 2 * shape[3] + 1])
    return {"image": image} | ({"size": size} if isinstance(model, _ToSize) else {})


def serialised(model: Any, *arguments: Tensor, **options: Any) -> bytes:
    """The file that `torch.onnx.export` makes of a module or a program."""
    logging.disable(logging.WARNING)  # the exporter lists what it skips, such as torchvision's ops
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(model, arguments, verbose=False, **options)
    finally:
        logging.disable(logging.NOTSET)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model_proto.SerializeToString()


def _serialised(model: nn.Module) -> bytes:
    inputs = _inputs(model, TRACED_SHAPE)
    shapes = [{0: "batch", 2: "height", 3: "width"}, None][: len(inputs)]
    return serialised(model, *inputs.values(), dynamic_shapes=shapes, output_names=["output"])


@torch.no_grad()
def _errors(contents: bytes, model: nn.Module) -> list[float]:
    import onnxruntime

    session, errors = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"]), []
    for shape in CHECKED_SHAPES:
        inputs = _inputs(model, shape)
        (found,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        expected = model(**inputs)
        errors.append(float((torch.from_numpy(found) - expected).norm() / expected.norm()))
    return errors


def export(weights: Weights, output: files.PathLike, *, force: bool = False) -> Export:
    """Writes a float32 file with the input `image`, (batch, 3, height, width). MambaSR's also has
    `size`, the output's height and width as two int64 values. A wrong file is not written."""
    if not all(map(importlib.util.find_spec, ("onnxscript", "onnxruntime"))):
        raise ValueError("exporting needs two more packages: pip install 'scanfuse[onnx]'")
    path = Path(output)
    files.check_replaceable(path)
    if (
        not isinstance(weights, nn.Module)
        and path.exists()
        and Path(weights).exists()
        and path.samefile(weights)
    ):
        raise ValueError(f"{path} holds the weights, and the ONNX file needs another name")
    if os.path.lexists(path) and not force:
        raise FileExistsError(f"{path} exists: --force replaces it")
    loaded = model_from(copy.deepcopy(weights), torch.device("cpu")).float()
    model = (_ToSize(loaded) if isinstance(loaded, MambaSR) else loaded).eval()
    contents = _serialised(model)
    errors = _errors(contents, model)
    # The median, as rounding can flip a pixel between two of C²SSM's clusters at any one size.
    if not torch.tensor(errors).median() <= TOLERANCE:
        raise FloatingPointError(
            f"the exported graph is off by {max(errors):.1e}, so it was not written"
        )
    files.write(path, contents)
    return Export(str(path), len(contents), list(_inputs(model, TRACED_SHAPE)), errors)
