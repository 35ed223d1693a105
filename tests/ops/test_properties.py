"""Each op on drawn shapes, strides and dtypes."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import scanfuse as sf
from scanfuse.measure import samples
from tests.support import assert_close, assert_matches, changed, is_emulated, needs

QUICK = {
    "derandomize": True,
    "deadline": None,
    "database": None,
    "phases": [Phase.generate],  # shrinking takes minutes in Triton's interpreter
    "suppress_health_check": list(HealthCheck),
}


def count(high, low=1):
    return st.integers(low, high)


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
@pytest.mark.parametrize("op", samples.RECORDS)
def test_any_shape_strides_and_dtype(variant, op):
    draw, choices = samples.RECORDS[op].draw, samples.RECORDS[op].choices
    needs(variant, draw())
    side = count(5 if is_emulated(variant) else 24)

    @settings(max_examples=3 if is_emulated(variant) else 15, **QUICK)
    @given(
        st.tuples(count(2), count(40, 4), side, side),
        st.fixed_dictionaries({name: st.sampled_from(values) for name, values in choices.items()}),
        st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
        count(999),
    )
    def case(shape, chosen, dtype, seed):
        torch.manual_seed(seed)
        assert_matches(
            variant, changed(draw(shape, **chosen), lambda t: t.to(dtype)), restrided(seed)
        )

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
