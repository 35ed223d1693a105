"""One process of the benchmarks: `TASK FOLDER DEVICE CASES SECONDS [GROUP]`.

A case that raises is noted, and the next one runs. One that takes more than SECONDS ends the
process with its stack printed, and so does a fault that leaves the GPU's context unusable.
"""

import faulthandler
import functools
import gc
import importlib
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.records import Records
from scanfuse.measure import bench
from scanfuse.measure.bench import timing
from scanfuse.measure.bench.cases import COMPILED, OURS, Case, is_compiled
from scanfuse.runtime import processes

SLOWEST_BASELINE = 1.0  # seconds
type Pieces = Iterator[tuple[str, Callable[[], dict[str, Any]]]]


def _first_runs(case: Case, device: torch.device, name: str) -> dict[str, Any]:
    """Leaves what it compiles in Triton's and inductor's caches on disk."""
    if is_compiled(name):
        torch.compiler.reset()
    run = case.contenders(device)[name](case.shape)
    run()
    seconds = min(timing.seconds_of(run, device) for _ in range(3))
    return {"case": str(case), "contender": name, "seconds": seconds}


def kernels(case: Case, device: torch.device, _: Path) -> Pieces:
    for name in case.contenders(device):
        if name.startswith(OURS):
            yield f"{case}: {name}", functools.partial(_first_runs, case, device, name)


def baselines(case: Case, device: torch.device, _: Path) -> Pieces:
    for name in filter(is_compiled, case.contenders(device)):
        yield f"{case}: {name}", functools.partial(_first_runs, case, device, name)


def estimates(case: Case, *_: object) -> Pieces:
    from benchmarks.ledger.cases import of_bench
    from benchmarks.ledger.run import Run
    from benchmarks.machine_code import cuda_code

    def estimated() -> dict[str, Any]:
        run = Run(of_bench(case), "default")
        seconds = {OURS: run.estimate, "channels-last": run.plain.estimate, COMPILED: run.ideal}
        for backend in ["triton", *["cuda"] * (not cuda_code.why_unavailable())]:
            seconds[f"{OURS}, {backend}"] = Run(run.case, backend).estimate
        return {"seconds": seconds}

    yield str(case), estimated


_report_on = functools.cache(bench.Report.on)


def timings(case: Case, device: torch.device, folder: Path) -> Pieces:
    """A compiled baseline runs only if its compiling has been seen to end."""

    def timed() -> dict[str, Any]:
        ready = Records(folder / "baselines").read()
        names = (f"{case}: {name}" for name in filter(is_compiled, case.contenders(device)))
        errors = [ready.get(name, {"error": "not compiled in time"})["error"] for name in names]
        report = _report_on(device)
        report.results.clear()
        report.add(case, device, SLOWEST_BASELINE, compiled=not any(errors))
        rows = report.rows()
        rows += [["", COMPILED, f"skipped: {error}", "", "", ""] for error in errors if error]
        (result,) = report.results
        faults = (t.skipped for t in result.timings if t.name.startswith(OURS) and t.skipped)
        facts = {"rows": rows, "speedup": result.speedup, "error": next(faults, None)}
        return facts | {"method": report.footer().splitlines()[-1]}

    yield str(case), timed


def main(task: str, folder: str, device: str, cases: str, seconds: str, group: str = "") -> None:
    faulthandler.register(signal.SIGINT, chain=True)
    records, place = Records(Path(folder, task)), torch.device(device)
    groups = importlib.import_module(cases).groups(place)
    listed = [(name, case) for name, own in groups.items() for case in own]
    pieces = {f.__name__: f for f in (kernels, baselines, estimates, timings)}[task]
    for rank, (own, case) in enumerate(listed):
        for name, work in pieces(case, place, Path(folder)) if group in ("", own) else ():
            if not records.claim(name, rank=rank):
                continue
            print(name)
            faulthandler.dump_traceback_later(float(seconds), exit=True)
            try:
                records.write(name, rank=rank, **work())
            except KeyboardInterrupt:  # the time is up, which is no fault of this case
                records.give_up(name)
                raise
            except Exception as error:
                traceback.print_exc()
                records.write(name, rank=rank, error=timing.first_line(error))
            gc.collect()
            if task != "estimates":
                processes.synchronise(place)
                torch.cuda.empty_cache()
            faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(*sys.argv[1:])
