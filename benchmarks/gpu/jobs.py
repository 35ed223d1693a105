"""Processes with limits, whose output goes to logs as it comes."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

GRACE = 4.0  # seconds between an interrupt, on which pytest sums up, and a kill
PASSED, LATE = "passed", "stopped at its limit"


@dataclass
class Job:
    """With `progress`, a process that dies is followed by another, if that number had grown."""

    name: str
    command: Sequence[str]
    environment: dict[str, str] = field(default_factory=dict)
    progress: Callable[[], int] = lambda: 0
    outcome: str = "not started"
    process: subprocess.Popen[bytes] | None = None

    def start(self, logs: Path) -> None:
        self.progress_at_start = self.progress()
        with (logs / f"{self.name}.log").open("a") as log:
            print("$", shlex.join(self.command), file=log, flush=True)
            try:
                self.process = subprocess.Popen(
                    self.command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | {"PYTHONUNBUFFERED": "1"} | self.environment,
                    start_new_session=True,
                )
            except OSError as error:
                self.outcome = f"did not start: {error}"

    def send(self, number: int) -> None:
        """To its children too."""
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def end(self, outcome: str) -> None:
        self.send(signal.SIGKILL)
        self.process, self.outcome = None, outcome

    def check(self, logs: Path) -> None:
        if self.process and (status := self.process.poll()) is not None:
            self.end(f"exit status {status}" if status else PASSED)
            if status and self.progress() > self.progress_at_start:
                self.start(logs)


def run_together(
    jobs: Sequence[Job], seconds: float, logs: Path, meanwhile: Callable[[], None] = lambda: None
) -> None:
    """Returns within that time, even if a process cannot be killed."""
    grace = min(GRACE, seconds / 5)
    deadline = time.monotonic() + seconds - grace
    try:
        for job in jobs if seconds > 0 else ():
            job.start(logs)
        while any(job.process for job in jobs) and time.monotonic() < deadline:
            time.sleep(0.2)
            for job in jobs:
                job.check(logs)
            meanwhile()
    finally:
        late, deadline = [job for job in jobs if job.process], time.monotonic() + grace
        for job in late:
            job.send(signal.SIGINT)
        for job in late:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.process.wait(max(0, deadline - time.monotonic()))
            job.end(LATE)
        meanwhile()
