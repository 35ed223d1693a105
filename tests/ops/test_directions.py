"""`selective_scan_2d(merge=False)`"""

import functools

import pytest
import torch

import scanfuse as sf
from scanfuse.measure import samples
from tests.support import assert_close, assert_matches, changed


def _apart(call):
    call.function = functools.partial(call.function, merge=False)
    return call


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("orders", [None, sf.orders.snake(3, 7)[:3]], ids=["four", "three"])
def test_each_direction_with_its_gradients(variant, orders, dtype):
    call = changed(samples.selective_scan_2d((2, 5, 3, 7), orders=orders), lambda t: t.to(dtype))
    found = assert_matches(variant, _apart(call))
    assert found["output 0"].shape == (2, 4 if orders is None else 3, 5, 3, 7)


def test_directions_are_in_pixel_order_and_add_up(variant):
    call = changed(samples.selective_scan_2d((1, 3, 4, 5)), lambda t: t.to(variant.device))
    merged, apart = call.run()[0], _apart(call).run()[0]
    assert_close(apart.sum(1), merged)
    call.tensors["x"][..., 1, 2] += 1
    moved = (call.run()[0] != apart).any(2)[0].cpu()
    by_rows, by_columns = torch.arange(20).view(4, 5), torch.arange(20).view(5, 4).T
    assert moved.equal(torch.stack([by_rows >= 7, by_columns >= 9, by_rows <= 7, by_columns <= 9]))
