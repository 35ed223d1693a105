import pytest

from scanfuse import orders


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
