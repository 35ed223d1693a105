"""`python -m benchmarks.scaling`: what a second thread gives, and what ten times the pixels cost.

The smaller maps are already beyond the caches, and their sides are friendly to the FFT.
"""

import dataclasses
import statistics

import torch

from scanfuse.measure.bench import timing
from scanfuse.measure.bench.cases import OURS, Case, scan_case, standard_cases

CPU, ROUNDS = torch.device("cpu"), 15
SMALL, LARGE = (540, 960), (1728, 3000)
BY_THREADS = "scan 8×128", "ffn 1×128", "fftconv", "head", "c2ssm 1×3×960"
BY_PIXELS = "scan 8×128", "cluster", "modulator", "ffn 1×32", "fourier", "fftconv"


def find(name: str) -> Case:
    return next(case for case in standard_cases(CPU) if str(case).startswith(name))


def compare(first: Case, second: Case, rounds: int) -> tuple[float, float]:
    """The second's time and peak memory over the first's. The two take turns."""
    runs = [(case, case.contenders(CPU)[OURS](case.shape)) for case in (first, second)]
    ratios = []
    for _ in range(rounds):
        seconds = []
        for case, run in runs:
            with timing.threads(case.threads):
                run()
                seconds.append(timing.seconds_of(run, CPU))
        ratios.append(seconds[1] / seconds[0])
    peaks = [timing.cost(run, CPU)[1] for _, run in runs]
    return statistics.median(ratios), peaks[1] / max(1, peaks[0])


if __name__ == "__main__":
    for case in (*map(find, BY_THREADS), scan_case("", (1, 16, *SMALL), 16, 1)):
        two, one = (dataclasses.replace(case, threads=count) for count in (2, 1))
        print(f"{case}: two threads give {compare(two, one, ROUNDS)[0]:.2f}×")
    for case in map(find, BY_PIXELS):
        small, large = (dataclasses.replace(case, shape=(1, 32, *size)) for size in (SMALL, LARGE))
        time, memory = compare(small, large, ROUNDS // 3)
        print(f"{small}: ten times the pixels takes {time:.1f}× the time, {memory:.1f}× the memory")
