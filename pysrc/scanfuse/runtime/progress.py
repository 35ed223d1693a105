"""Progress bars, on standard error."""

import sys
from collections.abc import Iterable


def track[Item](items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
    """Shows nothing unless standard error is a terminal."""
    if not sys.stderr.isatty():
        return items
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    return rich.progress.track(items, label, total, console=console, transient=True)
