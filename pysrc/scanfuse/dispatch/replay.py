"""Finds the replay for a call on a GPU back end, and records one when a kind of call comes back."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from scanfuse.backends.tape import Replay, Tape
from scanfuse.dispatch.torch_private import current_gpu, fp32_precision

BACKENDS = ("triton", "cuda")
MOST_KINDS = 1024  # for one op, after which it forgets them all
_SEEN_ONCE: Any = False


def _kind(flat: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that an op's checks and launches can depend on. None unless its tensors are plain."""
    kind: list[Any] = [fp32_precision("cuda", "conv"), fp32_precision("cuda", "matmul")]
    addresses: dict[int, int] = {}
    try:
        for x in flat:
            if type(x) is Tensor or type(x) is nn.Parameter:
                first = addresses.setdefault(address := x.data_ptr(), len(kind))
                kind += x.shape, x.stride(), x.dtype, x.device, x.is_neg(), address & 15, first
            elif x is not None and isinstance(x, Tensor):
                return None
            else:
                kind.append(x)
    except RuntimeError:  # it has no memory of its own, as when it is sparse or batched
        return None
    return *kind, flat[2].is_cuda and current_gpu()


class Replays:
    """Those of one op. Its flat arguments are the route and then the main tensor."""

    def __init__(self, host_reads: Sequence[int]) -> None:
        self.host_reads = host_reads  # the arguments whose values the op checks
        self.known: dict[tuple[Any, ...] | None, Replay | None] = {}

    def find(self, flat: Sequence[Any]) -> Replay | None:
        return self.known.get(_kind(flat)) if self.known and flat[0] in BACKENDS else None

    def run(self, op: Callable[..., Any], flat: Sequence[Any]) -> Any:
        if flat[0] not in BACKENDS or any(flat[index] is not None for index in self.host_reads):
            return op(*flat)
        replay = self.known.get(kind := _kind(flat))
        if replay:
            return replay(*flat)
        if replay is _SEEN_ONCE:
            results, self.known[kind] = Tape(flat[2].device).record(op, flat)
            return results
        results = op(*flat)
        if len(self.known) >= MOST_KINDS:
            self.known.clear()
        if kind is not None:
            self.known.setdefault(kind, _SEEN_ONCE)
        return results
