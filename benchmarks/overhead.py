"""`python -m benchmarks.overhead`: the microseconds that a call takes on a 2×2 map."""

import timeit
from collections.abc import Callable
from typing import Any

import torch

import scanfuse as sf
from scanfuse.measure import samples
from scanfuse.measure.samples import Call

TINY = (1, 4, 2, 2)


def microseconds(function: Callable[[], Any]) -> str:
    return f"{min(timeit.repeat(function, number=200, repeat=10)) / 200 * 1e6:9.0f}"


def report(name: str, call: Call) -> None:
    def forward() -> Any:
        return call.function(**call.tensors)

    plain, leaves = microseconds(forward), [t.requires_grad_() for t in call.tensors.values()]
    incoming = torch.ones_like(forward())
    both = microseconds(lambda: torch.autograd.grad(forward(), leaves, incoming))
    print(f"{name:18}{plain}{microseconds(forward)}{both}")


if __name__ == "__main__":
    x = torch.randn(TINY)
    weights, assignment = sf.cluster_aggregate(x, 1.0, 0.0)
    print(f"{'':18}  no grad recorded backward")
    report("selective_scan_2d", samples.selective_scan_2d(TINY, 2, 1))
    report("selective_scan", samples.selective_scan(TINY, 2, extras=("D", "delta_bias")))
    report("cluster_aggregate", Call("", lambda x: sf.cluster_aggregate(x, 1.0, 0.0)[0], {"x": x}))
    report("cluster_diffuse", Call("", lambda w: sf.cluster_diffuse(w, assignment), {"w": weights}))
    report("fourier_unit", samples.fourier_unit(TINY))
    report("fft_conv_block", samples.fft_conv_block(TINY))
    report("gated_ffn", samples.gated_ffn(TINY, 4))
