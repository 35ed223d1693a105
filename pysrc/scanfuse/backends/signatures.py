"""The kernels' signatures, which are the same on each back end that has them.

A kernel fills outputs that its caller has allocated. Tensors have any strides, and are float32,
bfloat16 or float16 unless stated. An axis of length 1 broadcasts where the shape says "1 or".
Maps are (batch, H, W, channels).
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

type Operands = Literal["float32", "tf32", "bfloat16", "float16"]  # of a product; sums are float32
type Product = Literal["conv", "matmul"]  # how the published model runs it
type OperandRule = Callable[[Tensor, Product], Operands]  # given the map that it reads


class ScanTensors(NamedTuple):
    """The differentiable inputs of K scans of L steps, D channels and N states; or their gradients.

    Where u has one entry for K > 1 directions, they all read it, and y is their sum.
    """

    u: Tensor  # (batch, 1 or K, L, D)
    delta: Tensor  # (batch, K, L, D), or with dt_weight its low-rank form (batch, K, L, R)
    dt_weight: Tensor | None  # (K, D, R); delta is then float32, with stride 1 along R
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


class Clustering(NamedTuple):
    """The arguments of `cluster_aggregate`."""

    x: Tensor
    alpha: Tensor  # one, or one per region
    beta: Tensor
    key: Tensor | None  # (heads·d, C)
    key_bias: Tensor | None
    value: Tensor | None
    value_bias: Tensor | None
    anchors: Tensor | None  # (K, 2)
    heads: int
    fold: int
    rows: int  # of the grid of anchors
    columns: int
    soft: bool
    scale_alpha: bool


class Clusters(NamedTuple):
    """What aggregating fills: contiguous, and float32 but for the indices.

    Keys and values are linear in x, so they are applied to the few anchors and centroids, and it is
    x itself that is pooled and gathered. A point is C values and a last one that counts its pixels,
    so a bias is one more column of its weight.
    """

    gates: Tensor  # (batch, heads·K, H, W); or in hard mode (batch, heads, H, W), the chosen one's
    shares: Tensor  # the softmax, in soft mode
    indices: Tensor  # int32, in hard mode
    cosines: Tensor  # like the gates
    norms: Tensor  # (batch, heads, H, W): the length of each pixel's key
    means: Tensor  # (batch, fold², K, C + 1): the anchors' points
    keys: Tensor  # (heads, batch·fold²·K, d): the anchors'
    probes: Tensor  # (batch, fold², heads·K, C + 1): times a point, its key along the anchor's
    mean_cosines: Tensor  # (batch, fold², heads·K), in soft mode
    sums: Tensor  # like the probes: the anchor's point + Σ gate · point


class ClusterGradients(NamedTuple):
    """Contiguous, and float32 but for the first two."""

    alpha: Tensor
    beta: Tensor
    key: Tensor | None  # (heads, d, C + 1), with the bias's
    value: Tensor | None
    sums: Tensor
    dots: Tensor  # like the gates: of `probe · point`
    factors: Tensor  # like the norms: through its length, a pixel's key gets itself times this
    probes: Tensor


class StepWeights(NamedTuple):
    projection: Tensor  # (R + 2·N, d)
    taps: Tensor  # (R + 2·N, 7)
    taps_bias: Tensor
    log_rates: Tensor  # (d, N)


class Term(NamedTuple):
    """A 1×1 convolution of a map, after at most one gate; or the gradients of its parts."""

    x: Tensor
    weight: Tensor  # (outputs, inputs), with or without (1, 1); or (batch, outputs, inputs)
    bias: Tensor | None = None
    by_channel: Tensor | None = None  # (batch, inputs)
    by_pixel: Tensor | None = None  # (batch, H·W)


class ModulatorWeights(NamedTuple):
    squeeze: Tensor  # (narrow, C)
    excite: Tensor  # (C, narrow)
    spatial: Tensor  # (2, 7, 7)


class Gates(NamedTuple):
    by_channel: Tensor
    by_pixel: Tensor
    pools: Tensor  # (batch, 2, C): each channel's mean and maximum


class Norm(NamedTuple):
    """Over the channels: LayerNorm if centred, else RMS norm. Without a weight, no norm."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    centred: bool = False
    eps: float = 0.0


class GateWeights(NamedTuple):
    shift: Tensor | None  # (D,)
    gate_weight: Tensor  # (D, C)
    gate_bias: Tensor | None
    out_weight: Tensor  # (C_out, D)
    out_bias: Tensor | None


class DepthwiseWeights(NamedTuple):
    """1×1 and depthwise 3×3; then SiLU, or with out_weight `GELU(first half) · second` and 1×1."""

    in_weight: Tensor  # (wide, C)
    in_bias: Tensor | None
    depthwise: Tensor  # (wide, 9)
    depthwise_bias: Tensor | None
    out_weight: Tensor | None  # (C_out, wide / 2)


class Kernels:
    """A back end overrides those that it has."""

    keeps_half = False  # whether a map between two kernels has its op's dtype, or is float32

    def __init__(self, operands: OperandRule) -> None:
        self.operands = operands

    def has(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(Kernels, name)

    def copy(self, out: Tensor, x: Tensor, /) -> None:
        """Changes a map's layout or dtype."""

    def matmul(self, out: Tensor, x: Tensor, weight: Tensor, add: bool, /) -> None:
        """Sets a map to `x @ weight`, or adds that to it."""

    def outer_sum(self, out: Tensor, x: Tensor, y: Tensor, /) -> None:
        """`out[i, j] = Σ x[..., i] · y[..., j]` over the pixels of two maps."""

    def box_means(self, means: Tensor, x: Tensor, rows: Tensor, columns: Tensor, /) -> None:
        """Fills (batch, fold², K, C). Box k of region (i, j) spans rows[i, k] and columns[j, k],
        which are int64 starts and ends. An empty one gives zeros."""

    def box_means_backward(
        self, dx: Tensor, dmeans: Tensor, rows: Tensor, columns: Tensor, /
    ) -> None:
        """Adds to dx."""

    def scan_dtype(self, wanted: torch.dtype, /) -> torch.dtype:
        """The one for a sum over directions, and for the gradients of r, B and C."""
        return torch.float32

    def scan_saved_size(self, batch: int, K: int, L: int, D: int, N: int, summed: bool, /) -> int:
        """The float32 values that are kept for the backward pass. Sizes may be symbolic."""
        raise NotImplementedError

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

    # Clusters: aggregating in three stages, and then their gradients from the last to the first.

    def cluster_anchors(self, kept: Clusters, given: Clustering, /) -> None:
        """Fills the means, keys and probes. Anchors with the same pixels get the same bits."""

    def cluster_assign(self, kept: Clusters, given: Clustering, /) -> None:
        """Fills the rest."""

    def cluster_centroids(self, centroids: Tensor, given: Clustering, kept: Clusters, /) -> None:
        """Fills (batch, heads, fold², K, d)."""

    def cluster_centroids_backward(
        self, grads: ClusterGradients, given: Clustering, kept: Clusters, dcentroids: Tensor, /
    ) -> None:
        """Fills the gradients of the value and the sums."""

    def cluster_assign_backward(
        self, grads: ClusterGradients, given: Clustering, kept: Clusters, dscores: Tensor | None, /
    ) -> None:
        """Fills all the others but the key's. `dscores` is the shares', or else the gates'."""

    def cluster_anchors_backward(
        self, dx: Tensor, grads: ClusterGradients, given: Clustering, kept: Clusters, /
    ) -> None:
        """Fills the key's gradient, and the contiguous dx with every stage's share."""

    def cluster_diffuse(
        self, out: Tensor, weights: Tensor, scores: Tensor, indices: Tensor | None, fold: int, /
    ) -> None:
        """The weights are (batch, fold², heads, K, C), and the scores are like the gates."""

    def cluster_diffuse_backward(
        self,
        dweights: Tensor,
        dscores: Tensor,
        weights: Tensor,
        scores: Tensor,
        indices: Tensor | None,
        dy: Tensor,
        fold: int,
        /,
    ) -> None:
        """Both gradients are contiguous float32."""

    def centroid_steps(self, steps: Tensor, A: Tensor, u: Tensor, weights: StepWeights, /) -> None:
        """Projects u, (sequences, K, d), and convolves that along K; and `A = −exp(log_rates)`.
        Both are contiguous float32."""

    def centroid_steps_backward(
        self,
        du: Tensor,
        grads: StepWeights,
        u: Tensor,
        weights: StepWeights,
        dsteps: Tensor,
        extra: Tensor,
        /,
    ) -> None:
        """Without the rates. `extra` is added to du; it and `dsteps` are contiguous float32."""

    # The rest are the kernels of the ops of the same names.

    def fourier_forward(
        self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: bool, /
    ) -> None:
        """With `residual` it adds x. Where `out` is float32 and planar, a GPU points it at the
        transform's own result, which other views of its memory do not see."""

    def fourier_backward(
        self,
        dx: Tensor,
        dweight: Tensor,
        dbias: Tensor | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: bool,
        dy: Tensor,
        /,
    ) -> None:
        """It fills dx as `fourier_forward` does its result."""

    def finish_convolution(
        self, out: Tensor, y: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool, /
    ) -> None:
        """`relu(y + bias + residual)`, for cuDNN's result y. `out` may be the residual."""

    def channel_gate(self, gate: Tensor, means: Tensor, s: Tensor, eca: Tensor, /) -> None:
        """Fills the means of a map's channels and their ECA gate, both float32 (batch, C)."""

    def channel_gate_backward(
        self, ds: Tensor, deca: Tensor, gate: Tensor, means: Tensor, eca: Tensor, dgate: Tensor, /
    ) -> None:
        """Adds to ds."""

    def depthwise_forward(
        self, out: Tensor, x: Tensor, norm: Norm, weights: DepthwiseWeights, residual: bool, /
    ) -> None: ...

    def depthwise_backward(
        self,
        dx: Tensor,
        grads: DepthwiseWeights,
        x: Tensor,
        weights: DepthwiseWeights,
        dy: Tensor,
        /,
    ) -> None:
        """Without the norm and the residual."""

    def channel_norm(self, out: Tensor, x: Tensor, norm: Norm, /) -> None: ...

    def channel_norm_backward(
        self,
        dx: Tensor,
        dweight: Tensor,
        dbias: Tensor,
        x: Tensor,
        norm: Norm,
        dy: Tensor,
        extra: Tensor | None,
        /,
    ) -> None:
        """`extra` is added to dx."""

    def norm_gate(
        self,
        out: Tensor,
        y: Tensor,
        x: Tensor,
        norm: Norm,
        weights: GateWeights,
        residual: Tensor | None,
        /,
    ) -> None: ...

    def norm_gate_backward(
        self,
        dy: Tensor,
        dx: Tensor,
        dnorm: Norm,
        grads: GateWeights,
        y: Tensor,
        x: Tensor,
        norm: Norm,
        weights: GateWeights,
        dout: Tensor,
        /,
    ) -> None: ...

    def pointwise(
        self, out: Tensor, terms: list[Term], residual: Tensor | None, relu: bool, /
    ) -> None:
        """Adds up one or two terms. `out` may be the first one's map, if that has a gate."""

    def pointwise_backward(self, grads: list[Term], terms: list[Term], dy: Tensor, /) -> None:
        """Before the ReLU. Two terms of one map may share its gradient."""

    def conv3x3(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        relu: bool,
        flipped: bool,
        /,
    ) -> None:
        """The weight is (outputs, inputs, 9), and its taps are reversed if `flipped`."""

    def conv3x3_backward(
        self, dweight: Tensor, dbias: Tensor | None, x: Tensor, dy: Tensor, /
    ) -> None:
        """dweight is contiguous."""

    def causal_conv(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        order: Tensor | None,
        silu: bool,
        /,
    ) -> None:
        """Of (batch, L, D), along a contiguous int64 permutation. The weight is (D, width)."""

    def causal_conv_backward(
        self,
        dx: Tensor,
        dweight: Tensor,
        dbias: Tensor | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        order: Tensor | None,
        silu: bool,
        dy: Tensor,
        /,
    ) -> None: ...

    # A convolution of stride 2 from a large map to a small one, and its transpose. The weight is
    # (small's channels, large's, S, S), with S 2 or 4. The large map has zeros round it, and its
    # sides are at most twice the small one's.

    def shrink(
        self, small: Tensor, large: Tensor, weight: Tensor, bias: Tensor | None, /
    ) -> None: ...

    def grow(
        self,
        large: Tensor,
        small: Tensor,
        weight: Tensor,
        spread: Tensor | None,
        residual: Tensor | None,
        /,
    ) -> None:
        """`spread` (large's channels, S, S) is the weight of one more channel, of ones."""

    def resample_sums(
        self,
        dweight: Tensor,
        dbias: Tensor | None,
        dspread: Tensor | None,
        small: Tensor,
        large: Tensor,
        /,
    ) -> None:
        """The gradients of either one's parameters, from its input and its output's gradient."""

    def modulator_gates(self, gates: Gates, x: Tensor, weights: ModulatorWeights, /) -> None: ...

    def modulator_gates_backward(
        self,
        dx: Tensor,
        grads: ModulatorWeights,
        x: Tensor,
        weights: ModulatorWeights,
        gates: Gates,
        dgates: Gates,
        /,
    ) -> None:
        """Adds to dx. It does not read the pools' gradient."""

    # The head. A stage is float32, (1 or batch, inputs, width), and its bias (1 or batch, width).
    # `budget` is the bytes that a pass may take for its inner maps.

    def head_moments(
        self,
        moments: Tensor,
        features: Tensor,
        stages: list[Tensor],
        height: int,
        width: int,
        budget: int,
        /,
    ) -> None: ...

    def head_output(
        self,
        out: Tensor,
        features: Tensor,
        stages: list[Tensor],
        weight: Tensor,
        bias: Tensor,
        budget: int,
        /,
    ) -> None: ...

    def head_inputs(
        self, out: Tensor, features: Tensor, y: Tensor, x: Tensor, sizes: Tensor, /
    ) -> None:
        """A pixel outside its size reads no memory outside the features."""

    def head_inputs_backward(
        self, dfeatures: Tensor, y: Tensor, x: Tensor, sizes: Tensor, dy: Tensor, /
    ) -> None: ...

    def stage_gelu(
        self, out: Tensor, x: Tensor, stage: Tensor, bias: Tensor | None, dy: Tensor | None, /
    ) -> None:
        """With dy, `out` is the gradient before the GELU."""

    def stage_moments(
        self,
        moments: Tensor,
        x: Tensor,
        stage: Tensor,
        bias: Tensor | None,
        dvalues: Tensor | None,
        /,
    ) -> None:
        """With `dvalues`, a channels-last map, it reads the moments' gradient and fills that."""


KERNEL_NAMES = frozenset(name for name in vars(Kernels) if name[0] != "_") - {"has", "keeps_half"}
