"""Cases on which test_gpu.py rehearses `make gpu`."""

import signal

from scanfuse.measure import samples
from scanfuse.measure.bench.cases import Case


def _raise(_):
    raise RuntimeError("a kernel did not compile")


def _hang(_):
    signal.pause()


def groups(_):
    draws = {"raises": _raise, "first": samples.channel_norm, "hangs": _hang}
    draws["last"] = samples.channel_norm
    return {"scan": [Case("norm", note, (1, 4, 2, 2), draw) for note, draw in draws.items()]}
