"""Judges results against the float64 reference, each output and each gradient by itself.

Where an op is discontinuous, the reference takes the side that the kernel took, but only within
rounding of a tie. A result may pass its tolerance only as far as rounding alone explains.
"""

import contextlib
import math
from unittest import mock

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import scanfuse as sf
from scanfuse.measure import check
from scanfuse.ops.cluster import functions as cluster

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.convolution, aten.convolution_backward}
ARITHMETIC = PRODUCTS | {aten.mul, aten.div, aten.sum, aten.mean, aten.sigmoid, aten._softmax}
FLOAT32_EPS, TF32_EPS = 2.0**-23, 2.0**-10


@contextlib.contextmanager
def noting_choices():
    """Yields a list, which gets the indices of each hard assignment."""
    choices, real = [], cluster.cluster_aggregate

    def noting(*arguments, **keywords):
        centroids, assignment = real(*arguments, **keywords)
        choices.append(assignment.indices)
        return centroids, assignment

    with mock.patch.object(cluster, "cluster_aggregate", noting):
        yield choices


def _imposing(choices, tie):
    remaining, real = iter(choices), cluster.reference.cluster_aggregate

    def imposed(*arguments):
        best, chosen = real(*arguments), next(remaining, None)
        if chosen is None:
            return best
        result = real(*arguments, chosen=chosen.cpu())
        assert (best[1] - result[1] <= tie).all(), "a pixel's centroid is not its best"
        return result

    return mock.patch.object(cluster.reference, "cluster_aggregate", imposed)


class _Relus(TorchFunctionMode):
    """Runs each ReLU as a product with a mask, which stays the same from run to run."""

    def __init__(self, tie):
        super().__init__()
        self.tie, self.masks, self.undecided, self.seen = tie, [], [], 0

    def __enter__(self):
        self.seen = 0
        return super().__enter__()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is not F.relu:
            return function(*arguments, **keywords or {})
        x = arguments[0]
        if self.seen == len(self.masks):
            self.masks.append((x > 0).double().requires_grad_())
            self.undecided.append(x.abs() < self.tie * x.square().mean().sqrt())
        self.seen += 1
        return x * self.masks[self.seen - 1].to(x.dtype)


class _Arithmetic(TorchDispatchMode):
    """Applies `before` to the floating operands of some ops, and `after` to their results."""

    def __init__(self, ops, before, after):
        super().__init__()
        self.ops, self.before, self.after = ops, before, after

    def __torch_dispatch__(self, op, types, arguments, keywords=None):
        def each(change, values):
            def floating(t):
                return change(t) if t.is_floating_point() else t

            return torch.utils._pytree.tree_map_only(torch.Tensor, floating, values)

        if op.overloadpacket not in self.ops:
            return op(*arguments, **keywords or {})
        return each(self.after, op(*each(self.before, arguments), **keywords or {}))


def _to_tf32(t):
    mantissa, exponent = torch.frexp(t)
    return torch.ldexp((mantissa * 2**11).round() / 2**11, exponent)


def narrow_products(operands):
    """Makes each product what cuBLAS or cuDNN gives in "tf32" or in a half dtype. A sum of two
    half maps is half too."""
    if operands == "tf32":
        return _Arithmetic(PRODUCTS, _to_tf32, lambda t: t)
    return _Arithmetic(PRODUCTS | {aten.add}, *[lambda t: t.to(operands).to(t.dtype)] * 2)


def _jitter(seed):
    """Gives float64 arithmetic errors of the size that float32's has."""
    generator = torch.Generator().manual_seed(seed)

    def shake(t):
        return t * (1 + FLOAT32_EPS * (torch.rand(t.shape, generator=generator).to(t) - 0.5))

    return _Arithmetic(ARITHMETIC, shake, shake)


class Oracle:
    """`eps` is that of the narrowest type which the kernel computes or stores in."""

    def __init__(self, call, choices=(), eps=FLOAT32_EPS):
        self.call, self.choices = call, choices
        self.tie = 8 * eps if eps == FLOAT32_EPS else 2 * eps
        self.relus = _Relus(self.tie)
        self.exact = self._run()

    def _run(self, wide=True, create_graph=False):
        def convert(t):
            return t.cpu().double() if wide and t.is_floating_point() else t.cpu()

        with sf.use_backend("reference"), _imposing(self.choices, self.tie), self.relus:
            return check.results(self.call, convert, create_graph)

    def _distance(self, exact, found):
        return sum(
            (exact[name] - found[name].cpu()).square().sum() / scale.square().sum()
            for name, scale in self.exact.items()
            if name.startswith("gradient") and scale.any()
        )

    def take_sides(self, found):
        """A kernel keeps its ReLUs' masks to itself, but they show in its gradients. This flips
        undecided ones, steepest first, for as long as that brings the reference closer."""
        masks, undecided = self.relus.masks, self.relus.undecided
        while any(places.any() for places in undecided):
            distance = self._distance(self._run(create_graph=True), found)
            slopes = torch.autograd.grad(distance, masks, materialize_grads=True)
            gains = [
                torch.where(places, slope * (2 * mask.detach() - 1), -math.inf)
                for places, slope, mask in zip(undecided, slopes, masks, strict=True)
            ]
            layer = max(range(len(gains)), key=lambda i: gains[i].max())
            place = torch.unravel_index(gains[layer].argmax(), gains[layer].shape)
            mask, undecided[layer][place] = masks[layer].detach(), False
            mask[place] = 1 - mask[place]
            if not self._distance(exact := self._run(), found) < distance:
                mask[place] = 1 - mask[place]
                return
            self.exact = exact

    def plain_errors(self, operands=None):
        """Those of plain PyTorch on the call's own dtypes, with products of `operands`."""
        with narrow_products(operands) if operands else contextlib.nullcontext():
            return check.errors(self._run(wide=False), self.exact)

    def rounding_errors(self):
        """What float32's rounding does to each result. It is large only where a sum cancels."""
        trials = []
        for seed in range(4):
            with _jitter(seed):
                trials.append(self._run())
        errors = [check.errors(trial, self.exact) for trial in trials]
        return {name: max(error[name] for error in errors) for name in self.exact}

    def faults(self, found, tolerance, plain_in=()):
        """The errors that are too large. In half precision or TF32, twice the plain form's error
        will do: `plain_in` then holds its products' operand type, or None for float32."""

        def beyond(allowed):
            errors = check.errors(found, self.exact)
            return {name: e for name, e in errors.items() if not e <= allowed[name]}

        allowed = {name: tolerance.of(name) for name in self.exact}
        if beyond(allowed):
            self.take_sides(found)
        for operands in plain_in if beyond(allowed) else ():
            plain = self.plain_errors(operands)
            allowed = {name: max(limit, 2 * plain[name]) for name, limit in allowed.items()}
        if beyond(allowed):
            rounding = self.rounding_errors()
            allowed = {name: max(limit, 4 * rounding[name]) for name, limit in allowed.items()}
        return beyond(allowed)
