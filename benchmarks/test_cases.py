"""The cases of `scanfuse bench`, under pytest-benchmark: `pytest benchmarks -k fourier`."""

import pytest

from scanfuse.measure.bench import timing
from scanfuse.measure.bench.cases import standard_cases
from scanfuse.runtime import processes

DEVICE = processes.pick_device()
ENTRIES = [(case, name) for case in standard_cases(DEVICE) for name in case.contenders(DEVICE)]


@pytest.mark.parametrize(("case", "name"), ENTRIES, ids=str)
def test_speed(benchmark, case, name):
    if reason := timing.why_skipped(case, name, DEVICE, limit=10):
        pytest.skip(reason)
    run = case.contenders(DEVICE)[name](case.shape)
    benchmark.group = str(case)
    assert benchmark.pedantic(timing.seconds_of, (run, DEVICE), rounds=5, warmup_rounds=1) > 0
