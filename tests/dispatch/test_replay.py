"""From its third time on, a kind of call on a GPU back end is a replay."""

from unittest import mock

import pytest
import torch

import scanfuse as sf
from scanfuse.dispatch.registry import OPS, Op
from scanfuse.measure import check
from scanfuse.measure.samples import CALLS
from tests.support import changed, needs

SHAPE = (2, 4, 2, 3)


@pytest.fixture
def gpu(variant):
    if variant.backend not in ("triton", "cuda"):
        pytest.skip("only GPU back ends replay")
    return variant


def _drawn(gpu, op):
    return changed(needs(gpu, CALLS[op](SHAPE)), lambda t: t.to(gpu.device))


def _results(gpu, call):
    return check.results(call, lambda t: t.to(gpu.device))


def _recorded(gpu, op):
    call = _drawn(gpu, op)
    call.run(), call.run()
    return call


def _plainly(run):
    with mock.patch("scanfuse.dispatch.replay.BACKENDS", ()):
        return run()


@pytest.mark.parametrize("op", CALLS)
def test_a_replay_on_new_tensors_gives_the_same_bits(gpu, op):
    first, call = _drawn(gpu, op), _drawn(gpu, op)
    _results(gpu, first), _results(gpu, first)
    with mock.patch.object(Op, "run", autospec=True, side_effect=Op.run) as run:
        replayed = _results(gpu, call)
    for (unreplayed, *flat), _ in run.call_args_list:
        has_orders = any(flat[index] is not None for index in unreplayed.replays.host_reads)
        assert has_orders or flat[0] != "triton", unreplayed.name
    for name, expected in _plainly(lambda: _results(gpu, call)).items():
        assert replayed[name].equal(expected), name


def test_another_layout_or_alignment_is_another_kind(gpu):
    call = _recorded(gpu, "selective_scan_2d")
    x = call.tensors["x"]
    shifted = x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x)
    for other in (shifted, x.mT.contiguous().mT):
        call.tensors["x"] = other
        assert call.run()[0].equal(_plainly(call.run)[0])
    assert len(OPS["scan_2d"].replays.known) == 3


def test_inputs_that_shared_a_storage_may_come_apart(gpu):
    call = _drawn(gpu, "selective_scan_2d")
    sizes = [-(-t.numel() // 4) * 4 for t in call.tensors.values()]
    pieces = torch.empty(sum(sizes), device=gpu.device).split(sizes)
    joined = {
        name: piece.as_strided(t.shape, t.stride()).copy_(t)
        for (name, t), piece in zip(call.tensors.items(), pieces, strict=True)
    }
    call.run(joined), call.run(joined)
    call = _drawn(gpu, "selective_scan_2d")
    assert call.run()[0].equal(_plainly(call.run)[0])
    assert len(OPS["scan_2d"].replays.known) == 1


def test_arguments_are_still_checked(gpu):
    tensors = _recorded(gpu, "selective_scan_2d").tensors
    with pytest.raises(ValueError, match="dt_bias must have shape"):
        sf.selective_scan_2d(**tensors | {"dt_bias": tensors["dt_bias"][:2]})
    with pytest.raises(TypeError, match="dense"):
        sf.selective_scan_2d(**tensors | {"dt_bias": tensors["dt_bias"].to_sparse()})
    orders = torch.arange(6, device=gpu.device).repeat(4, 1)
    for _ in range(3):
        sf.selective_scan_2d(**tensors, orders=orders)
    with pytest.raises(ValueError, match="permutations"):
        sf.selective_scan_2d(**tensors, orders=orders // 2)


def test_a_mode_still_sees_the_op(gpu):
    call = _recorded(gpu, "selective_scan_2d")
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        call.run()
    assert list(counter.get_flop_counts()["Global"]) == [torch.ops.scanfuse.scan_2d]
