import pytest
import torch

from scanfuse import orders
from scanfuse.dispatch.permutations import check_permutations
from scanfuse.measure.dry_run.meter import Meter


def test_snake():
    assert orders.snake(2, 3).tolist() == [
        [0, 1, 2, 5, 4, 3],
        [0, 3, 4, 1, 2, 5],
        [3, 4, 5, 2, 1, 0],
        [5, 2, 1, 4, 3, 0],
    ]


def test_diagonal():
    assert orders.diagonal(2, 3)[:2].tolist() == [[0, 1, 3, 2, 4, 5], [0, 3, 1, 4, 2, 5]]


def test_windows_are_cut_at_the_edges():
    assert orders.windowed(3, 3, window=2)[0].tolist() == [0, 1, 3, 4, 2, 5, 6, 7, 8]


def test_hilbert_on_a_square():
    assert orders.hilbert(4, 4)[0].tolist() == [
        0,
        1,
        5,
        4,
        8,
        12,
        13,
        9,
        10,
        14,
        15,
        11,
        7,
        6,
        2,
        3,
    ]


def test_hilbert_stays_local():
    for run in orders.hilbert(45, 70)[0].split(64):
        assert (run // 70).max() - (run // 70).min() < 20 and (run % 70).max() - (
            run % 70
        ).min() < 20


def test_an_empty_map_is_refused():
    with pytest.raises(ValueError, match="width must be at least 1"):
        orders.snake(3, 0)


def waits(order):
    with Meter(lambda launch: None) as meter:
        check_permutations(order)
    return sum(event.kind == "wait" for event in meter.events)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_our_own_and_their_rows_cause_no_wait(mode):
    with mode():
        own = orders.snake(3, 4, device="meta")
        assert [waits(rows) for rows in (own, own[1::2], own[2:].expand(5, -1, -1))] == [0, 0, 0]
        assert [waits(other) for other in (own[:, :6], own.view(-1)[None, 1:13])] == [1, 1]


def test_others_are_checked_again_only_after_a_write():
    order = torch.empty(2, 4, 12, dtype=torch.int64, device="meta")
    assert [waits(order[0]), waits(order[0]), waits(order), waits(order)] == [1, 0, 1, 0]
    order[1, 2].zero_()
    assert [waits(order), waits(order)] == [1, 0]


def test_writes_that_torch_does_not_count():
    with torch.inference_mode():
        order = torch.empty(4, 12, dtype=torch.int64, device="meta")
        assert [waits(order), waits(order)] == [1, 1]
    order = orders.snake(2, 2)
    order.numpy()[0, 0] = 1
    with pytest.raises(ValueError, match="lacks 0"):
        check_permutations(order)
