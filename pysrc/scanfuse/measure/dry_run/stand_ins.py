"""What takes the place of the launchers, and of the few calls that would tell meta tensors from a
GPU's, for the length of a dry run. Each passes real tensors on to what it replaces."""

import contextlib
import functools
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.dispatch import checks, torch_private
from scanfuse.measure.dry_run.meter import Meter, OwnLaunch
from scanfuse.measure.layers import tensors_in

NO_STREAM = object()


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` takes the original first, and serves only this thread. Modules of ours that
    imported the name get it too."""
    original, thread = getattr(owner, name), threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    modules = [module for key, module in list(sys.modules.items()) if key.startswith("scanfuse")]
    holders = {owner, *(module for module in modules if vars(module).get(name) is original)}
    for holder in holders:
        setattr(holder, name, call)
    try:
        yield
    finally:
        for holder in holders:
            setattr(holder, name, original)


def _triton_launcher(meter: Meter, original: Any, kernel: Any, grid: Any) -> Callable[..., Any]:
    """A kernel may state its bytes as Triton's own profiler has it: by `launch_metadata`."""

    def launch(*args: Any, **kwargs: Any) -> Any:
        if not any(x.is_meta for x in tensors_in((args, kwargs))):
            return original(kernel, grid)(*args, **kwargs)
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        describe = getattr(kernel, "launch_metadata", None)
        stated = describe(grid, None, arguments) if describe else {}
        return meter.launch(OwnLaunch(kernel, grid, arguments), stated.get("bytes"))

    return launch


def _cuda_binder(meter: Meter) -> Any:
    """The CUDA back end's module is made anew, over launchers that only tell the meter."""

    def call(name: str, *args: Any) -> Any:
        if args and args[0] is NO_STREAM:
            return meter.launch(OwnLaunch(name, None, dict(enumerate(args[1:]))))
        return getattr(native, name)(*args)

    native = importlib.import_module("scanfuse._cuda")
    calls = {name: functools.partial(call, name) for name, f in vars(native).items() if callable(f)}
    spec: Any = importlib.util.find_spec("scanfuse.backends.cuda")
    module: Any = importlib.util.module_from_spec(spec)
    sys.modules[native.__name__] = SimpleNamespace(**vars(native) | calls)  # type: ignore[assignment]
    try:
        spec.loader.exec_module(module)
    finally:
        sys.modules[native.__name__] = native
    module._stream = lambda x: NO_STREAM
    return module.bind


def _from_host(meter: Meter, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Dispatch does not see Python's numbers become a meta tensor."""
    made = original(*args, **kwargs)
    if made.is_meta and not isinstance(args[-1] if args else None, Tensor):
        meter.wait("copy from the host")
    return made


def _attention(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    """On meta tensors torch would hold the whole attention matrix, which a GPU does not."""
    if q.ndim == 4 and q.shape[:2] == k.shape[:2] and q.dtype != torch.float64:
        return torch_private.fused_attention(q, k, v)
    plain: Any = torch_private.decomposition(torch.ops.aten.scaled_dot_product_attention.default)
    return plain(q, k, v, *args, **kwargs)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """On a GPU it is one kernel, with a mask of bytes."""
    return torch.native_dropout(x, p, train)[0] if train and p > 0 else x


@contextlib.contextmanager
def installed(meter: Meter) -> Iterator[None]:
    cuda_binder = functools.cache(lambda: _cuda_binder(meter))

    def kernels(original: Callable[..., Any], name: str, rule: Any = None) -> Any:
        def noted(*question: object) -> str:
            meter.asked.append(rule(*question))
            return meter.asked[-1]

        if rule is None:  # they are only being asked what they have
            return original(name)
        return cuda_binder()(noted) if name == "cuda" else original(name, noted)

    from_host = functools.partial(_from_host, meter)
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (backends, "kernels", kernels),
        (checks, "has_values", lambda original, x: x.is_meta or original(x)),
        (torch, "tensor", from_host),
        (torch, "as_tensor", from_host),
        (Tensor, "new_tensor", from_host),
    ]
    if not backends.BACKENDS["triton"].missing:
        interface = importlib.import_module("triton.runtime.jit").KernelInterface
        wrappers.append((interface, "__getitem__", functools.partial(_triton_launcher, meter)))
    with contextlib.ExitStack() as stack:
        aten = stack.enter_context(torch_private.scoped_library("aten", "IMPL"))
        aten.impl("scaled_dot_product_attention", _attention, "AutogradMeta")
        aten.impl("dropout", _dropout, "AutogradMeta")
        for wrapper in wrappers:
            stack.enter_context(wrapped(*wrapper))
        yield
