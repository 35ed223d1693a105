"""Checks the kernels on this machine against the float64 reference, gradients too."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.backends import cpu
from scanfuse.measure.samples import CALLS, Call, Tolerance
from scanfuse.runtime.progress import track

OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = Tolerance()


@dataclass(frozen=True)
class Variant:
    """A back end; on the CPU, with one instruction set."""

    backend: str
    instruction_set: str | None = None

    def __str__(self) -> str:
        return f"{self.backend}-{self.instruction_set}" if self.instruction_set else self.backend

    @property
    def device(self) -> str:
        return (
            "cpu" if self.backend == backends.REFERENCE else backends.BACKENDS[self.backend].device
        )

    def has(self, family: str) -> bool:
        return self.backend == backends.REFERENCE or backends.has_kernel(self.backend, family)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(backends.use_backend(self.backend))
            if self.instruction_set:
                stack.enter_context(cpu.use_instruction_set(self.instruction_set))
            if self.device == "cuda":  # by default convolutions are TF32, and cuDNN's bits may vary
                exact = torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=False)
                stack.enter_context(exact)
            yield


def available_variants() -> list[Variant]:
    gpu = [
        b.name for b in backends.BACKENDS.values() if b.name != "cpu" and not b.why_unavailable()
    ]
    return [
        *(Variant("cpu", name) for name in cpu.INSTRUCTION_SETS),
        *map(Variant, gpu),
        Variant(backends.REFERENCE),
    ]


def relative_error(value: Tensor, expected: Tensor) -> float:
    value, expected = (t.detach().cpu().double() for t in (value, expected))
    return float((value - expected).norm() / expected.norm().clamp(min=1e-30))


def results(
    call: Call, convert: Callable[[Tensor], Tensor] = lambda t: t, create_graph: bool = False
) -> dict[str, Tensor]:
    """The outputs, and each input's gradient under fixed output gradients that any dtype holds."""
    tensors = {name: convert(tensor).detach() for name, tensor in call.tensors.items()}
    leaves = {name: t.requires_grad_() for name, t in tensors.items() if t.is_floating_point()}
    outputs, generator = call.run(tensors), torch.Generator().manual_seed(0)
    incoming = [
        convert((torch.randint(-32, 33, y.shape, generator=generator) / 16).to(y.dtype))
        for y in outputs
    ]
    grads = torch.autograd.grad(outputs, list(leaves.values()), incoming, create_graph=create_graph)
    named = {f"output {i}": y.detach() for i, y in enumerate(outputs)}
    return named | {f"gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}


def exact_results(call: Call) -> dict[str, Tensor]:
    with backends.use_backend(backends.REFERENCE):
        return results(call, lambda t: t.cpu().double() if t.is_floating_point() else t.cpu())


def errors(found: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    return {name: relative_error(found[name], exact[name]) for name in exact}


@dataclass
class Verdict:
    op: str
    backend: str
    output_error: float
    gradient_error: float
    same_bits: bool | None  # in a second run; the reference is not held to that
    passed: bool


def _verdict(name: str, variant: Variant, call: Call) -> Verdict:
    with variant.active():
        first, same_bits = results(call, lambda t: t.to(variant.device)), None
        if variant.backend != backends.REFERENCE:
            second = results(call, lambda t: t.to(variant.device))
            same_bits = all(
                t.allclose(second[key], 0, 0, equal_nan=True) for key, t in first.items()
            )
        found = errors(first, exact_results(call))
    kinds = [[e for key, e in found.items() if key.startswith(k)] for k in ("output", "gradient")]
    worst = [float(torch.tensor(kind).max()) for kind in kinds]  # torch's maximum keeps a NaN
    passed = all(error <= call.tolerance.of(key) for key, error in found.items())
    return Verdict(
        name, str(variant), worst[0], worst[1], same_bits, passed and same_bits is not False
    )


def check() -> list[Verdict]:
    """Each op on each back end that can run here. Errors are ‖result − exact‖ / ‖exact‖."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        calls = {name: draw() for name, draw in CALLS.items()}
    jobs = [
        (n, v, call)
        for n, call in calls.items()
        for v in available_variants()
        if v.has(call.family)
    ]
    return [_verdict(*job) for job in track(jobs, "checking")]
