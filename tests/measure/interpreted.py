"""Prints what a layer really allocates and launches, with its kernels in Triton's interpreter."""

import gc
import itertools
import json
import sys

import torch

import scanfuse as sf

LAYERS = {
    "SS2D": lambda: (sf.nn.SS2D(16, d_state=4), torch.randn(1, 2, 3, 16)),
    "GatedFFN": lambda: (sf.nn.GatedFFN(16), torch.randn(1, 12, 13, 16).movedim(3, 1)),
    "ClusterScan": lambda: (sf.nn.ClusterScan(16), torch.randn(1, 6, 7, 16).movedim(3, 1)),
}


def peak_of(run):
    """In the blocks that torch's GPU allocator would deal."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        run()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return max(itertools.accumulate(-(-n // 512) * 512 if n > 0 else n // 512 * 512 for n in sizes))


def measured(name, train):
    from triton.runtime.interpreter import GridExecutor

    (layer, x), launches, start = LAYERS[name](), [], GridExecutor.__call__

    def launch(*args, **named):
        launches.append(start(*args, **named))
        gc.collect()  # the interpreter leaves its arguments in cycles

    GridExecutor.__call__ = launch
    with sf.use_backend("triton"), torch.set_grad_enabled(train):
        peak = peak_of(lambda: layer(x).mean().backward() if train else layer(x))
    GridExecutor.__call__ = start
    return train, peak, len(launches)


if __name__ == "__main__":
    from tests.emulation import interpreter

    interpreter.install()
    gc.freeze()
    print(json.dumps([measured(sys.argv[1], train) for train in (False, True)]))
    gc.unfreeze()
