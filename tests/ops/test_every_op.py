"""What must hold for each op in scanfuse.measure.samples.CALLS, on each back end."""

import threading

import pytest
import torch

from scanfuse.measure import check
from scanfuse.measure.samples import CALLS
from tests.oracle import Oracle, noting_choices
from tests.support import assert_matches, changed, is_emulated, needs, poisoned_memory

pytestmark = pytest.mark.parametrize("op", CALLS)
NARROW = (2, 6, 3, 5)


def test_matches_float64(variant, op):
    assert_matches(variant, needs(variant, CALLS[op]()))


@pytest.mark.large
@pytest.mark.kernels_only
@pytest.mark.one_per_backend
def test_an_error_of_one_percent_in_the_smallest_gradient_is_caught(variant, op):
    call = needs(variant, CALLS[op]())
    with noting_choices() as choices:
        found = check.results(call, lambda t: t.to(variant.device))
    smallest = min((n for n in found if n.startswith("gradient")), key=lambda n: found[n].norm())
    found[smallest] = 1.01 * found[smallest]
    assert list(Oracle(call, choices).faults(found, call.tolerance)) == [smallest]


@pytest.mark.parametrize("shape", [(1, 6, 1, 1), (1, 4, 1, 19), (1, 18, 17, 1)], ids=str)
def test_thin_maps(variant, op, shape):
    assert_matches(variant, needs(variant, CALLS[op](shape)))


@pytest.mark.large
@pytest.mark.kernels_only
@pytest.mark.parametrize("shape", [(3, 64, 37, 70), (1, 134, 9, 131)], ids=str)
def test_many_blocks_and_threads(variant, op, shape):
    assert_matches(variant, needs(variant, CALLS[op](shape)))


@pytest.mark.large
@pytest.mark.kernels_only
@pytest.mark.parametrize("shape", [(2, 7, 5, 6), (1, 32, 11, 10)], ids=str)
def test_the_same_result_without_gradients(variant, op, shape):
    call = changed(needs(variant, CALLS[op](shape)), lambda t: t.to(variant.device))
    expected = check.results(call)["output 0"]
    with poisoned_memory():
        assert call.run()[0].equal(expected)


def test_empty_batch(variant, op):
    call = needs(variant, CALLS[op]((0, 6, 3, 5)))
    found = check.results(call, lambda t: t.to(variant.device))
    assert all(not tensor.any() for tensor in found.values())
    assert found["output 0"].shape[0] == 0


def sliced(t):
    room = t.new_zeros([2 * size + 1 for size in t.shape])
    return room[tuple(slice(1, None, 2) for _ in t.shape)].copy_(t)


def transposed(t):
    backwards = list(range(t.ndim))[::-1]
    return t.permute(backwards).contiguous().permute(backwards)


@pytest.mark.kernels_only
@pytest.mark.parametrize(
    "layout", [torch.Tensor.contiguous, sliced, transposed], ids=lambda f: f.__name__
)
def test_layouts(variant, op, layout):
    assert_matches(variant, needs(variant, CALLS[op](NARROW)), layout)


@pytest.mark.kernels_only
def test_expanded_inputs_and_gradients(variant, op):
    call = needs(variant, CALLS[op](NARROW))
    name, x = next(iter(call.tensors.items()))
    call.tensors[name] = x[:1].expand_as(x)
    inner = call.function
    call.function = lambda **tensors: sum(
        y.sum() for y in torch.utils._pytree.tree_leaves(inner(**tensors))
    )
    assert_matches(variant, call, outputs=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(variant, op, dtype):
    found = assert_matches(
        variant, changed(needs(variant, CALLS[op](NARROW)), lambda t: t.to(dtype))
    )
    assert found["output 0"].dtype == (torch.float32 if op.startswith("head") else dtype)


def test_nan_stays_in_its_batch_item(variant, op):
    call = changed(needs(variant, CALLS[op](NARROW)), lambda t: t.to(variant.device))
    clean = call.run()[0]
    next(iter(call.tensors.values()))[1, 2, ..., 1] = torch.nan
    result = call.run()[0]
    assert result[1].isnan().any()
    assert result[0].equal(clean[0])


def test_black_input(variant, op):
    call = needs(variant, CALLS[op](NARROW))
    next(iter(call.tensors.values())).zero_()
    found = check.results(call, lambda t: t.to(variant.device))
    assert all(tensor.isfinite().all() for tensor in found.values())


@pytest.mark.kernels_only
def test_same_bits_each_time(variant, op):
    call = needs(variant, CALLS[op](NARROW if is_emulated(variant) else (3, 34, 30, 41)))
    first, second = (check.results(call, lambda t: t.to(variant.device)) for _ in range(2))
    assert [name for name in first if not first[name].equal(second[name])] == []


@pytest.mark.large
@pytest.mark.one_per_backend
@pytest.mark.kernels_only
def test_from_several_threads(variant, op):
    call, found = needs(variant, CALLS[op]((2, 20, 24, 31))), []

    def work():
        with variant.active():
            found.append(check.results(call, lambda t: t.to(variant.device)))

    team = [threading.Thread(target=work) for _ in range(4)]
    for thread in team:
        thread.start()
    for thread in team:
        thread.join()
    work()
    assert len(found) == 5
    assert all(max(check.errors(other, found[-1]).values()) < 1e-6 for other in found)


@pytest.mark.kernels_only
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_offsets_past_32_bits(variant, op, axis):
    """The input's last item, channel or column lies past 2³¹ elements. Few pages are touched."""
    call = needs(variant, CALLS[op]((3, 4, 2, 3)))
    name, x = next(iter(call.tensors.items()))
    call = changed(call, torch.Tensor.half)
    strides = list(x.contiguous().stride())
    strides[axis] = 2**31 // (x.shape[axis] - 1) + 64
    far = torch.empty_strided(x.shape, strides, dtype=torch.float16, device=variant.device).copy_(x)
    near = changed(call, lambda t: t.to(variant.device))
    found, expected = (
        check.results(c)
        for c in (type(call)(call.family, call.function, near.tensors | {name: far}), near)
    )
    assert max(check.errors(found, expected).values()) < 2e-3
