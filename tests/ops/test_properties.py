"""Each op on drawn shapes, strides and dtypes."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import scanfuse as sf
from scanfuse.measure import samples
from tests.support import assert_close, assert_matches, changed, is_emulated, needs

QUICK = {
    "derandomize": True,
    "deadline": None,
    "database": None,
    "suppress_health_check": list(HealthCheck),
}


def count(high, low=1):
    return st.integers(low, high)


PAIR = st.tuples(count(3), count(3))
SETTINGS = {
    samples.selective_scan_2d: {"states": count(20), "rank": count(18)},
    samples.selective_scan: {
        "states": count(20),
        "groups": st.tuples(*[st.sampled_from([None, 1])] * 2),
    },
    samples.clusters: {
        "heads": count(3),
        "depth": count(20, 6),
        "fold": count(3),
        "centroids": PAIR,
        "assignment": st.sampled_from(["hard", "soft"]),
    },
    samples.fourier_unit: {"outputs": count(20), "bias": st.booleans()},
    samples.fft_conv_block: {},
    samples.gated_ffn: {
        "hidden": count(70),
        "outputs": st.none() | count(40),
        "normed": st.booleans(),
    },
    samples.depthwise_silu: {"wide": count(70)},
    samples.channel_norm: {"centred": st.booleans()},
    samples.norm_gate: {"wide": count(70, 4)},
    samples.pointwise: {"outputs": count(70), "per_item": st.booleans()},
    samples.conv3x3: {"outputs": count(70)},
    samples.modulate: {},
    samples.streamed_head: {"scale": st.floats(0.6, 4), "heads": st.sampled_from([1, 2, 3])},
}
# Rounding can move a ReLU or a largest score across its edge. Other values will not meet that edge,
# where a fault in the shape, strides or dtype would show again.
DISCONTINUOUS = samples.clusters, samples.fourier_unit, samples.fft_conv_block, samples.modulate


def restrided(seed):
    """Stores a tensor with its axes in a random order, and some of them with gaps."""
    generator = torch.Generator().manual_seed(seed)

    def layout(t):
        order = torch.randperm(t.ndim, generator=generator)
        steps = torch.randint(1, 3, (t.ndim,), generator=generator).tolist()
        room = t.new_zeros([t.shape[axis] * step for axis, step in zip(order, steps, strict=True)])
        return (
            room[tuple(slice(None, None, step) for step in steps)]
            .permute(order.argsort().tolist())
            .copy_(t)
        )

    return layout


@pytest.mark.kernels_only
@pytest.mark.parametrize("draw", SETTINGS, ids=lambda draw: draw.__name__)
def test_any_shape_strides_and_dtype(variant, draw):
    needs(variant, draw())
    side = count(5 if is_emulated(variant) else 24)

    @settings(max_examples=3 if is_emulated(variant) else 15, **QUICK)
    @given(
        st.tuples(count(2), count(40, 4), side, side),
        st.fixed_dictionaries(SETTINGS[draw]),
        st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
        count(999),
    )
    def case(shape, chosen, dtype, seed):
        eps = torch.finfo(dtype).eps
        gradients = max(1e-4, eps**0.5 if draw is samples.fft_conv_block else 2 * eps)

        def compare():
            call = changed(draw(shape, **chosen), lambda t: t.to(dtype))
            assert_matches(variant, call, restrided(seed), max(2e-5, eps), gradients)

        torch.manual_seed(seed)
        try:
            compare()
        except AssertionError:
            if draw not in DISCONTINUOUS:
                raise
            compare()

    case()


@settings(max_examples=25, **QUICK)
@given(count(150), st.floats(0, 1))
def test_a_scan_can_be_resumed_from_its_last_state(length, share):
    torch.manual_seed(length)
    call, cut = samples.selective_scan((1, 5, 1, length)), int(share * length)
    outputs, state = [], call.tensors["initial_state"]
    for part in (slice(cut), slice(cut, None)):
        steps = {name: call.tensors[name][..., part] for name in ("u", "delta", "B", "C", "z")}
        y, state = call.run(call.tensors | steps | {"initial_state": state})
        outputs.append(y)
    whole, last = call.run()
    assert_close(torch.cat(outputs, 2), whole)
    assert_close(state, last)


@settings(max_examples=60, **QUICK)
@given(count(40), count(40), st.sampled_from(sf.orders.__all__))
def test_orders_are_permutations(height, width, name):
    orders = getattr(sf.orders, name)(height, width)
    assert orders.sort().values.equal(torch.arange(height * width).expand(4, -1))
    if name in ("snake", "hilbert"):
        assert ((orders // width).diff().abs() + (orders % width).diff().abs() == 1).all()
