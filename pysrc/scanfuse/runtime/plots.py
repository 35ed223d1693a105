"""The charts. matplotlib is imported only when one is drawn."""

import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from scanfuse.data.files import PathLike, write

SUFFIXES = (".png", ".svg", ".pdf")
INK, FAINT = "#1f5fa8", "#9aa5b1"


def check_name(path: PathLike | None) -> None:
    """Called before the measurement, which a wrong name would waste."""
    if path is not None and Path(path).suffix.lower() not in SUFFIXES:
        raise ValueError(f"a plot's name must end in one of {', '.join(SUFFIXES)}, got {path}")


@contextmanager
def chart(path: PathLike, height: float = 4.0, columns: int = 1) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    check_name(path)
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False}):
        figure = Figure(figsize=(9, height), dpi=120, layout="constrained")
        yield figure.subplots(1, columns)
        figure.savefig(file := io.BytesIO(), format=Path(path).suffix[1:].lower())
        write(path, file.getvalue())


def training(log: Sequence[Mapping[str, float]], path: PathLike) -> None:
    with chart(path) as axes:
        losses = [entry["loss"] for entry in log]
        axes.plot([entry["step"] for entry in log], losses, color=INK, linewidth=1)
        axes.set(xlabel="step", ylabel="loss")
        if len(losses) > 50:  # the first steps would flatten the rest
            axes.set_ylim(0.95 * min(losses), 1.1 * max(losses[len(losses) // 25 :]))
        if scored := [entry for entry in log if "psnr" in entry]:
            right = axes.twinx()
            right.plot([e["step"] for e in scored], [e["psnr"] for e in scored], "o-", color="C1")
            right.set_ylabel("validation PSNR (dB)", color="C1")


def speedups(ratios: Mapping[str, tuple[float, str]], title: str, path: PathLike) -> None:
    """Each with the name of the baseline that it is over."""
    with chart(path, 1.2 + 0.25 * len(ratios)) as axes:
        bars = axes.barh(
            list(ratios), [r - 1 for r, _ in ratios.values()], left=1, color=INK, log=True
        )
        axes.bar_label(bars, [f"{r:.1f}× {name}" for r, name in ratios.values()], padding=3)
        axes.axvline(1, color=FAINT)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.xaxis.set_minor_formatter("")
        axes.margins(x=0.45, y=0.01)
        axes.invert_yaxis()
        axes.set_xlabel("speed beside the fastest baseline")
        axes.figure.suptitle(title)


def memory_over_time(timeline: Sequence[Any], title: str, path: PathLike) -> None:
    edges = [0.0, *itertools.accumulate(stretch.seconds for stretch in timeline)]
    peaks = [stretch.peak_bytes / 2**20 for stretch in timeline]
    with chart(path, 4.5) as axes:
        axes.stairs(peaks, edges, fill=True, color=INK, alpha=0.8)
        for layer, group in itertools.groupby(range(len(peaks)), lambda i: timeline[i].layer):
            members = list(group)
            start, end = edges[members[0]], edges[members[-1] + 1]
            if end - start > edges[-1] / 60:
                axes.axvline(start, color=FAINT, linewidth=0.5)
                place = {"transform": axes.get_xaxis_transform(), "ha": "center", "va": "top"}
                axes.text((start + end) / 2, 0.99, layer, rotation=90, fontsize=8, **place)
        axes.set(xlabel="seconds", ylabel="peak of each layer above the start (MiB)", title=title)
        axes.set(xlim=(0, edges[-1]), ylim=(0, 1.45 * max(1, *peaks)))


class Point(NamedTuple):
    size: int
    seconds: float | None  # a dry run has none
    peak_bytes: int


def _number_plainly(axis: Any) -> None:
    """A log axis would write its powers of ten as maths, which these charts do not parse."""
    from matplotlib import ticker

    if axis.get_scale() == "log":
        low, high = axis.get_view_interval()
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 1e3 * low else (1,)))
        axis.set_major_formatter(ticker.EngFormatter(sep="") if high > 1e5 else "{x:,g}")
        axis.set_minor_formatter("")


def curves(lines: Mapping[str, Sequence[Point]], across: str, title: str, path: PathLike) -> None:
    """Memory and time against size."""
    with chart(path, columns=2) as (memory, time):
        for name, points in lines.items():
            sizes, seconds, peaks = zip(*sorted(points), strict=True)
            memory.loglog(sizes, [max(peak / 2**20, 0.01) for peak in peaks], "o-", label=name)
            if None not in seconds:
                time.loglog(sizes, seconds, "o-")
        memory.set(xlabel=across, ylabel="peak memory (MiB)")
        time.set(xlabel=across, ylabel="seconds", visible=bool(time.lines))
        for axis in (memory.xaxis, memory.yaxis, time.xaxis, time.yaxis):
            _number_plainly(axis)
        memory.legend()
        memory.figure.suptitle(title)
