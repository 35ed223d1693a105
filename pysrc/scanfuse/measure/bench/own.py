"""Cases on the user's own shapes and settings."""

import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

from scanfuse.dispatch.checks import check_choice, check_positive
from scanfuse.measure.bench.cases import Case, workloads
from scanfuse.measure.samples.record import RECORDS, Shape, Workload

# The scans go by the names of their layers' arguments too.
ALIASES = {"d_state": "states", "dt_rank": "rank"}


def subjects() -> dict[str, Workload]:
    """Each name of the standard cases, with its first case; then each other op."""
    found: dict[str, Workload] = {}
    for workload in workloads():
        found.setdefault(workload.name, workload)
    others = {n: r.draw for n, r in RECORDS.items() if not any(w.draw is None for w in r.workloads)}
    return found | {
        n: Workload(n, "", (1, 64, 128, 128), draw=d) for n, d in others.items() if n not in found
    }


def _checked(shape: Any) -> Shape:
    if not isinstance(shape, Sequence) or len(shape) != 4:
        raise ValueError(f"a shape is (batch, channels, height, width), got {shape!r}")
    for size in shape:
        check_positive("each size in a shape", size)
    return shape[0], shape[1], shape[2], shape[3]


def own_case(op: str, shape: Any, settings: Mapping[str, Any], **how: Any) -> Case:
    check_choice("op", op, tuple(known := subjects()))
    like = known[op]
    shape = _checked(like.shape if shape is None else shape)
    assert like.draw is not None
    taken = inspect.signature(like.draw).parameters
    chosen = dict(like.settings) | ({"rank": math.ceil(shape[1] / 32)} if op == "scan" else {})
    chosen |= {ALIASES[n] if ALIASES.get(n) in taken else n: v for n, v in settings.items()}
    note = " ".join(f"{name}={value}" for name, value in chosen.items() if name != "extras")
    states = like.states and like.states // like.settings["states"] * chosen["states"]
    return Case(op, note, shape, functools.partial(like.draw, **chosen), states=states, **how)
