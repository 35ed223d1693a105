import argparse
import functools
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from benchmarks import gpu
from benchmarks.gpu import plan, tables
from benchmarks.gpu.jobs import LATE, PASSED, Job, run_together

SECONDS = 570  # of the whole, which leaves some of ten minutes
BUILT, PREPARED = 0.25, 0.55  # the shares of that by which these stages end


class Session:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.began, self.folder = options, time.monotonic(), options.folder
        self.plan = plan.Plan(self.folder, options.device, options.cases)
        self.jobs: list[Job] = []
        self.optional: list[Job] = []
        (self.folder / "logs").mkdir(parents=True)

    def left(self, share: float = 1) -> float:
        return self.began + share * self.options.seconds - time.monotonic()

    def run(self, jobs: list[Job], seconds: float) -> bool:
        print(f"{time.monotonic() - self.began:4.0f} s:", *(job.name for job in jobs), flush=True)
        show = functools.partial(tables.write_table, self.folder)
        run_together(jobs, min(seconds, self.left()), self.folder / "logs", show)
        return all(job.outcome == PASSED for job in jobs)

    def needs(self, job: Job, seconds: float) -> bool:
        self.jobs.append(job)
        return self.run([job], seconds)

    def build(self) -> bool:
        """If nvcc fails, Triton's kernels can still be run."""
        settings = {}
        if self.options.device == "cuda":
            if not self.needs(plan.look(), 60):
                return False
            capability = (self.folder / "logs/device.log").read_text().split()[-1]
            settings["TORCH_CUDA_ARCH_LIST"] = capability
        paths = [str(plan.LIBRARY), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        shutil.rmtree(plan.LIBRARY, ignore_errors=True)  # with any module of an earlier build
        return self.needs(plan.build("build", **settings), self.left(BUILT)) or self.needs(
            plan.build("build-without-cuda", SCANFUSE_CUDA="0"), 60
        )

    def measure(self) -> None:
        skipped = self.options.skip
        seconds = self.left(1 if "timings" in skipped else PREPARED)
        tests = [] if "tests" in skipped else self.plan.tests()
        self.optional += (
            [] if {"timings", "compiling"} & {*skipped} else self.plan.preparations(seconds)
        )
        self.jobs += tests
        self.run([*self.optional, *tests], seconds)
        names = [] if "timings" in skipped else self.options.groups
        limits = {name: plan.GROUPS[name] * self.options.seconds / SECONDS for name in names}
        timings = {
            name: self.plan.timings(name, self.options.case_seconds or 0.7 * limit)
            for name, limit in limits.items()
        }
        self.jobs += timings.values()
        for name, job in timings.items():
            self.run([job], limits[name])
        for job in timings.values():  # with what the others have left
            if job.outcome == LATE and self.left() > 10:
                self.run([job], self.left())


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=gpu.__doc__)
    default = Path(time.strftime("out/gpu-%Y%m%d-%H%M%S"))
    parser.add_argument("folder", nargs="?", type=Path, default=default, help="for the results")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit on the whole")
    parser.add_argument("--case-seconds", type=float, help="[default: 0.7 of its group's limit]")
    stages = "build", "tests", "compiling", "timings"
    parser.add_argument("--skip", nargs="+", choices=stages, default=[])
    parser.add_argument("--groups", nargs="+", choices=plan.GROUPS, default=plan.GROUPS)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses")
    parser.add_argument("--cases", default="benchmarks.gpu.cases", help="the module that has them")
    options = parser.parse_args(arguments)
    if (options.folder / "logs").exists():
        parser.error(f"{options.folder} holds an earlier run: name another folder")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    session = Session(options)
    try:
        if "build" in options.skip or session.build():
            session.measure()
    finally:
        summary, is_sound = tables.summary(options.folder, session.jobs, session.optional)
        (options.folder / "summary.txt").write_text(f"{summary}\n")
        print(f"\n{summary}\nThe table and the logs are in {options.folder}.")
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
