"""The jobs of each stage."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.jobs import Job
from benchmarks.gpu.records import Records

LIBRARY = Path("build/gpu").resolve()
TESTS = "tests/ops", "tests/dispatch", "tests/models/test_golden.py", "tests/nn/test_layers.py"
FAR = "offsets_past_32_bits"  # which takes 4 GiB
GROUPS = {"scan": 50, "frame": 100, "scans": 60, "models": 40, "autocast": 50, "layers": 40}  # s
CAPABILITY = "import torch; print('%d.%d' % torch.cuda.get_device_capability())"
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "3"}


def look() -> Job:
    return Job("device", [sys.executable, "-W", "ignore", "-c", CAPABILITY])


def build(name: str, **environment: str) -> Job:
    command = [sys.executable, "setup.py", "--quiet", "build", "--build-lib", str(LIBRARY)]
    return Job(name, command, environment)


@dataclass
class Plan:
    folder: Path
    device: str
    cases: str  # a module with `groups(device)`

    def share(self, fraction: float) -> int:
        return max(1, round(fraction * len(os.sched_getaffinity(0))))

    def pytest(
        self, name: str, backends: str, *selection: str, before: tuple[str, ...] = ()
    ) -> Job:
        options = "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "benchmarks.gpu.reporting"
        command = [*before, sys.executable, "-m", "pytest", *options, *selection]
        command += [f"--records={self.folder / name}", f"--only={backends}", "--no-summary"]
        return Job(name, command, dict(ONE_THREAD))

    def tests(self) -> list[Job]:
        backends = "triton,cuda" if self.device == "cuda" else "cpu"
        shared = f"--numprocesses={self.share(0.6)}", "--maxschedchunk=1", "--max-worker-restart=40"
        return [
            self.pytest("tests", backends, *TESTS, "-k", f"not {FAR}", *shared),
            self.pytest("far-offsets", backends, "tests/ops/test_every_op.py", "-k", FAR),
            *self.sanitizers(),
        ]

    def sanitizers(self) -> list[Job]:
        """Without torch's cache each tensor is an allocation, so an overrun cannot hide in one."""
        if self.device != "cuda" or not (sanitizer := shutil.which("compute-sanitizer")):
            return []
        jobs = [
            self.pytest(
                f"{tool}-{backend}",
                backend,
                *("tests/ops/test_every_op.py", "-k", "matches_float64"),
                before=(sanitizer, "--error-exitcode=1", f"--tool={tool}"),
            )
            for tool in ("memcheck", "racecheck")
            for backend in ("triton", "cuda")
        ]
        for job in jobs:
            job.environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        return jobs

    def worker(self, name: str, task: str, seconds: float, group: str = "", **env: str) -> Job:
        arguments = task, self.folder, self.device, self.cases, seconds, group
        command = [sys.executable, "-m", "benchmarks.gpu.worker", *map(str, arguments)]
        return Job(name, command, env, Records(self.folder / task).count)

    def preparations(self, seconds: float) -> list[Job]:
        """Compiling for a whole model takes minutes, so the frame gets a process per case."""
        compiled = ["frame", *GROUPS][: self.share(0.4)]
        tasks = [("kernels", "")] * self.share(0.25) + [("baselines", name) for name in compiled]
        return [
            self.worker(f"{task}-{number}", task, seconds, group, **ONE_THREAD)
            for number, (task, group) in enumerate(tasks)
        ] + [
            self.worker(
                f"estimates-{n}", "estimates", seconds, CUDA_VISIBLE_DEVICES="", **ONE_THREAD
            )
            for n in range(self.share(0.125))
        ]

    def timings(self, group: str, seconds_each: float) -> Job:
        return self.worker(f"timings-{group}", "timings", seconds_each, group)
