"""The kernels' signatures, which are the same on each back end that has them.

A kernel fills outputs that its caller has allocated. Tensors have any strides, and are float32,
bfloat16 or float16 unless stated. An axis of length 1 broadcasts where the shape says "1 or".
Maps are (batch, H, W, channels).
"""

from typing import NamedTuple, Protocol

from torch import Tensor


class ScanTensors(NamedTuple):
    """The differentiable inputs of K scans of L steps, D channels and N states; or their gradients.

    Where u has one entry for K > 1 directions, they all read it, and y is their sum in float32.
    """

    u: Tensor  # (batch, 1 or K, L, D)
    delta: Tensor  # (batch, K, L, D), or with dt_weight its low-rank form (batch, K, L, R)
    dt_weight: Tensor | None  # (K, D, R)
    dt_bias: Tensor | None  # (K, D)
    A: Tensor  # (K, D, N)
    B: Tensor  # (batch, K, L, N)
    C: Tensor  # (batch, K, L, N)
    B_scale: Tensor | None = None  # (K, D, N): a factor on B that is constant in time
    C_scale: Tensor | None = None  # (K, D, N)
    D: Tensor | None = None  # (K, D)
    z: Tensor | None = None  # (batch, K, L, D)
    initial: Tensor | None = None  # (batch, K, D, N)


class Walk(NamedTuple):
    """The position along L that each direction visits at each step."""

    order: Tensor | None = None  # (1 or batch, K, L) int64 permutations
    width: int = 0  # without `order`: the map's width for the built-in four, or 0 for a sequence


class Kernels(Protocol):
    def copy(self, out: Tensor, x: Tensor, /) -> None:
        """Changes a map's layout or dtype."""

    def matmul(self, out: Tensor, x: Tensor, weight: Tensor, add: bool, /) -> None:
        """Sets a map to `x @ weight`, or adds that to it."""

    def outer_sum(self, out: Tensor, x: Tensor, y: Tensor, /) -> None:
        """`out[i, j] = Σ x[..., i] · y[..., j]` over the pixels of two maps."""

    def scan_saved_size(self, batch: int, K: int, L: int, D: int, N: int, summed: bool, /) -> int:
        """How many float32 values the forward pass keeps for the backward. Sizes may be symbolic."""

    def scan_forward(
        self,
        inputs: ScanTensors,
        walk: Walk,
        softplus: bool,
        y: Tensor,
        last: Tensor | None,
        saved: Tensor | None,
        /,
    ) -> None:
        """y is shaped like u, and `last` like the initial state."""

    def scan_backward(
        self,
        inputs: ScanTensors,
        walk: Walk,
        softplus: bool,
        saved: Tensor,
        dy: Tensor,
        dlast: Tensor | None,
        grads: ScanTensors,
        /,
    ) -> None:
        """Fills a gradient for each input that is given; those of B and C may be None."""
