"""OpenVINO and ONNX Runtime, where they are installed, on an export of a module's plain form."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from scanfuse import backends
from scanfuse.inference.exporting import serialised

OPENVINO, ONNX_RUNTIME = "OpenVINO", "ONNX Runtime"
type Runtime = Callable[[bytes, list[Any], bool], Callable[[], Any]]


class _WithWeights(nn.Module):
    def __init__(self, op: Callable[..., Any], main: str, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.op, self.main, self.names = op, main, list(weights)
        self.weights = nn.ParameterList(weights.values())

    def forward(self, x: Tensor) -> Any:
        return self.op(**{self.main: x}, **dict(zip(self.names, self.weights, strict=True)))


def as_module(function: Any, tensors: dict[str, Tensor]) -> tuple[nn.Module, dict[str, Tensor]]:
    """And its inputs. An op's tensors after the first become weights."""
    if isinstance(function, nn.Module):
        return function, tensors
    (main, x), *weights = tensors.items()
    return _WithWeights(function, main, dict(weights)), {"x": x}


def exported(module: nn.Module, tensors: Mapping[str, Tensor], as_written: bool) -> bytes:
    """At these sizes alone. Unless `as_written`, scans, transforms and clusters take the forms that
    suit any size, which are slower for clusters."""
    with backends.use_backend(backends.REFERENCE), torch.no_grad():
        if as_written:
            return serialised(torch.export.export(module, (), dict(tensors)))
        return serialised(module, kwargs=dict(tensors))


def _openvino(graph: bytes, inputs: list[Any], is_half: bool) -> Callable[[], Any]:
    """Its default precision is bfloat16 on a CPU that has it."""
    # With this package, each import of OpenVINO is reported over the network.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    core = importlib.import_module("openvino").Core()
    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    settings |= {} if is_half else {"INFERENCE_PRECISION_HINT": "f32"}
    model = core.compile_model(core.read_model(graph), "CPU", settings)
    request = functools.cache(model.create_infer_request)
    return lambda: request().infer(inputs, share_inputs=True, share_outputs=True)[0]


def _onnx_runtime(graph: bytes, inputs: list[Any], _: bool) -> Callable[[], Any]:
    runtime = importlib.import_module("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # as another runs next
    session = runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    named = {given.name: x for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, named)[0]


def installed() -> dict[str, Runtime]:
    every = (OPENVINO, "openvino", _openvino), (ONNX_RUNTIME, "onnxruntime", _onnx_runtime)
    if not importlib.util.find_spec("onnxscript"):
        return {}
    return {name: start for name, module, start in every if importlib.util.find_spec(module)}
