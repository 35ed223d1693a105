"""Makes Ctrl-C end a command promptly. Python alone would wait for the running kernel to return."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from scanfuse.data import files

GRACE_SECONDS = 1.0


def _watch(signals: int, ended: threading.Event) -> None:
    with open(signals, "rb", buffering=0) as pipe:
        while number := pipe.read(1):
            if number[0] == signal.SIGINT and not ended.wait(GRACE_SECONDS):
                files.remove_unfinished()
                os._exit(128 + signal.SIGINT)


@contextmanager
def interruptible() -> Iterator[None]:
    (reader, writer), ended = os.pipe(), threading.Event()
    os.set_blocking(writer, False)
    before = signal.set_wakeup_fd(writer)
    threading.Thread(target=_watch, args=(reader, ended), daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        signal.set_wakeup_fd(before)
        os.close(writer)
