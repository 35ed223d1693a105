"""Every name of torch's that is not public, so that a new release can break only this file."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _any_requires_grad as any_requires_grad
from torch._C import _AutoDispatchBelowADInplaceOrView as below_autograd
from torch._C import _current_autograd_node, _current_graph_task_id
from torch._C import _DisableAutocast as autocast_off
from torch._C import _get_fp32_precision_getter as fp32_precision
from torch._C._autograd import _get_sequence_nr as next_node_number
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.library import _scoped_library as scoped_library
from torch.nn.modules import module as all_modules
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "any_requires_grad",
    "autocast_off",
    "below_autograd",
    "fp32_precision",
    "next_node_number",
    "scoped_library",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
]

# Not a subclass, which may be quantised or sharded. The last two stand in while exporting.
PLAIN_TENSORS = nn.Parameter, Tensor, FakeTensor, FunctionalTensor
# A module's attributes: its tables, and the method by which DataParallel copies it for a device.
CHILDREN, PARAMETERS, REPLICATE = "_modules", "_parameters", "_replicate_for_data_parallel"
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def is_captured() -> bool:
    """Whether the compiler, the exporter or the tracer is recording a graph."""
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def is_intercepted() -> bool:
    """Whether a mode or the profiler would see an op that torch dispatches."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._autograd._profiler_enabled()
    )


class PlainDispatchMode(TorchDispatchMode):
    """One that does not import the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def raw_stream(gpu: int) -> int:
    return torch._C._cuda_getCurrentRawStream(gpu)


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """Of (shape, strides, dtype), on the current device of that type, past the dispatcher."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")


def constant[F: Callable[..., object]](function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant
def is_onnx_export() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_transformed() -> bool:
    """Under these transforms a registered op would fail, or drop the tangents unnoticed."""
    if is_onnx_export():
        return True
    if torch.compiler.is_dynamo_compiling():
        return False
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def assume(condition: bool) -> None:
    """Tells a tracer of a fact about sizes that it cannot see."""
    torch._check(condition)


def loop_node(
    step: Callable[..., list[Tensor]], state: Tensor, inputs: list[Tensor], constants: list[Tensor]
) -> list[Tensor]:
    """Runs `state, output = step(state, *inputs[i], *constants)` as one graph node. Returns the
    last state and the stacked outputs."""
    from torch._higher_order_ops.scan import scan_op

    return scan_op(step, [state], inputs, tuple(constants))


def backward_pass() -> int:
    """Identifies the one that this thread is working for; -1 outside of any."""
    return _current_graph_task_id()


def running_node_number() -> int | None:
    """A thread numbers the autograd nodes that it makes. This is the one now running."""
    node = _current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_unused(storages: list[torch.UntypedStorage], index: int) -> bool:
    """Whether nothing but the list holds that storage."""
    return sys.getrefcount(storages[index]) == 2 and (
        torch._C._storage_Use_Count(storages[index]._cdata) == 1
    )


def version(x: Tensor) -> int:
    """Counts the writes to x and to its views."""
    return x._version


def softmax_backward(dy: Tensor, y: Tensor, axis: int) -> Tensor:
    return torch._softmax_backward_data(dy, y, axis, y.dtype)


def is_mutating(op: OpOverload) -> bool:
    return op._schema.is_mutable


def decomposition(op: OpOverload) -> Callable[..., object] | None:
    """What eager PyTorch runs for an op that is only a composition of others."""
    key = torch.DispatchKey.CompositeImplicitAutograd
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return (lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)) if is_composite else None


def dispatching_to(key: str) -> Any:
    """A context in which this thread's calls pass through that dispatch key, on any tensor."""
    return torch._C._IncludeDispatchKeyGuard(torch._C._dispatch_key_parse(key))


def fused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True)[0]


def thread_pool() -> list[int | None]:
    """The addresses of libtorch's `parallel_for` and thread count. Raises AttributeError."""
    libtorch = ctypes.CDLL(torch._C.__file__)
    functions = libtorch.torch_parallel_for, libtorch.torch_get_num_threads
    return [ctypes.cast(function, ctypes.c_void_p).value for function in functions]


def global_hooks() -> list[Callable[..., object]]:
    if not all_modules._has_any_global_hook():
        return []
    return [hook for table in HOOKS for hook in getattr(all_modules, f"_global{table}").values()]


def hook_tables(module: nn.Module | None) -> list[dict[int, object]]:
    """Of every kind, state dicts' too. With None, the global ones."""
    attributes = vars(all_modules if module is None else module)
    return [v for k, v in attributes.items() if k.endswith("_hooks") and isinstance(v, dict)]


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails as a bad index does, without waiting for the device."""
    torch._assert_async(condition, message)


def as_no_view(y: Tensor) -> Tensor:
    """A view of a result that nothing else holds, as a tensor of its own, with no copy. `+=` on a
    view would drop the hook that FSDP puts on a module's output."""
    return torch.ops.aten._unsafe_view(y, y.shape)


def sequential_scan(step: Callable[..., Any], state: Tensor, inputs: Any) -> Any:
    return torch._higher_order_ops.scan(step, state, inputs)


def associative_scan(combine: Callable[..., Any], values: Any, axis: int, mode: str) -> Any:
    return torch._higher_order_ops.associative_scan(combine, values, axis, combine_mode=mode)
