"""`LIBCUDA OP...`: checks that a replay gives the driver what Triton's own launch path gives it.

Triton compiles and launches for real, on CPU tensors, with driver.c for its libcuda.
"""

import ctypes
import dataclasses
import sys
from unittest import mock

from torch.utils._pytree import tree_leaves
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompiledKernel
from triton.runtime import driver

from scanfuse import backends
from scanfuse.dispatch.registry import Op
from scanfuse.measure import check
from scanfuse.measure.samples import CALLS

SHAPE = (2, 32, 48, 48)
kinds, seen, inputs = {}, [], []


def _value(kind, place):
    if not kind.startswith("*"):
        return ctypes.string_at(place, max(1, int("".join(filter(str.isdigit, kind))) // 8))
    address = ctypes.c_uint64.from_address(place).value
    is_given = any(0 <= address - x.data_ptr() < x.nbytes for x in inputs)
    return address if is_given else address % 64


@ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint), ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p)
)
def _on_launch(config, function, parameters):
    values = [_value(kind, parameters[i]) for i, kind in enumerate(kinds[function])]
    seen.append((function, config[:7], values))


def _loading(load):
    def run(kernel):
        load(kernel)
        every = tree_leaves([*kernel.src.signature.values()])
        kinds[kernel.function] = [kind for kind in every if kind != "constexpr"]

    return run


def install(library):
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(library), "on_launch")
    hook.value = ctypes.cast(_on_launch, ctypes.c_void_p).value
    driver.set_active(absent := CudaDriver())
    absent.get_current_device, absent.get_current_stream = lambda: 0, lambda _: 0
    absent.get_device_capability = lambda _: (9, 0)
    CompiledKernel._init_handles = _loading(CompiledKernel._init_handles)
    backends.BACKENDS["triton"] = dataclasses.replace(backends.BACKENDS["triton"], device="cpu")


def launches_of(call):
    inputs[:], seen[:] = call.tensors.values(), []
    with backends.use_backend("triton"):
        check.results(call)
    return [*seen]


if __name__ == "__main__":
    install(sys.argv[1])
    for name in sys.argv[2:] or CALLS:
        first, second = CALLS[name](SHAPE), CALLS[name](SHAPE)
        expected = launches_of(second)
        launches_of(first)
        with mock.patch.object(Op, "run", side_effect=AssertionError("not replayed")):
            assert launches_of(second) == expected != [], name
        print(f"{name}: {len(expected)} launches are alike")
