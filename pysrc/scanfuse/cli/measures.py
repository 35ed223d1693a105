"""The commands that measure: info, check and bench."""

from typing import Annotated, Any

import torch
import typer
from typer import Argument, Option

from scanfuse.cli import common
from scanfuse.cli.common import Device, Json, Plot, Settings, say
from scanfuse.measure import bench as benchmarks
from scanfuse.measure import check as checks
from scanfuse.measure import info as installation
from scanfuse.runtime import plots


def info(as_json: Json = False) -> None:
    """Show the versions, the devices, and which back ends can run."""
    report = installation.info()
    if as_json:
        return common.print_json(report)
    for name, text in (report["versions"] | report["devices"]).items():
        say(f"{name:10} {text}")
    say("\nBack ends")
    for name, backend in report["backends"].items():
        reason = backend["unavailable_because"]
        say(
            f"{name:10} "
            + (f"cannot run: {reason}" if reason else f"ready: {', '.join(backend['kernels'])}")
        )
    say("reference  ready: every op, on any device")


def check(as_json: Json = False) -> None:
    """Compare each op on each back end with the float64 reference, gradients too."""
    verdicts = checks.check()
    failed = sum(not verdict.passed for verdict in verdicts)
    if as_json:
        common.print_json(verdicts)
    else:
        names = list(dict.fromkeys(verdict.backend for verdict in verdicts))
        rows: dict[str, dict[str, str]] = {}
        for v in verdicts:
            cell = f"{v.output_error:.0e} / {v.gradient_error:.0e}" + " FAILED" * (not v.passed)
            cell += ": two runs differ" * (v.same_bits is False)
            rows.setdefault(v.op, {})[v.backend] = cell
        common.print_table(
            ["op", *names], [[op, *(row.get(n, "") for n in names)] for op, row in rows.items()]
        )
        limits = f"{checks.OUTPUT_TOLERANCE:.0e} / {checks.GRADIENT_TOLERANCE:.0e}"
        say(f"Relative errors of outputs / gradients; the limits are {limits}.")
        say("Each kernel ran twice, to the same bits unless marked.")
        if torch.cuda.is_available():
            say("TF32 convolutions were off, and torch.backends.cudnn.deterministic was on.")
        say(f"{len(verdicts) - failed} passed, {failed} failed.")
    if failed:
        raise typer.Exit(1)


def bench(
    op: Annotated[
        str | None, Argument(help="scan, cluster, ffn, fourier, c2ssm, ... [default: all]")
    ] = None,
    shapes: Annotated[
        list[str] | None,
        Option("--shape", metavar="BxCxHxW", help="Your own case. Several give a curve."),
    ] = None,
    dtype: Annotated[
        str | None, Option(help="Of your own case: float32, bfloat16 or float16.")
    ] = None,
    train: Annotated[
        bool, Option("--train", help="Time your own case's backward pass too.")
    ] = False,
    settings: Settings = None,
    small: Annotated[bool, Option("--small", help="Shrink the shapes, for a quick look.")] = False,
    sweep: Annotated[bool, Option("--sweep", help="Draw the shapes from --seed.")] = False,
    seed: int = 0,
    match: Annotated[str, Option(help="Keep the cases whose names contain this.")] = "",
    compiled: Annotated[
        bool, Option("--compile/--no-compile", help="Time the compiled and exported baselines too.")
    ] = True,
    max_seconds: Annotated[
        float, Option(min=0, help="Skip baselines that would take longer.")
    ] = 10,
    device: Device = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Time ops, layers and models beside their baselines."""
    plots.check_name(plot)
    limits: Any = {"compiled": compiled, "max_seconds": max_seconds, "device": device}
    if not (shapes or dtype or train or settings):
        report = benchmarks.bench(
            op, small=small, sweep=seed if sweep else None, match=match, **limits
        )
    elif op is None or small or sweep or match:
        raise ValueError(
            "your own case needs an op's name, and takes no --small, --sweep or --match"
        )
    else:
        own = [common.parse_shape(shape) for shape in shapes] if shapes else None
        report = benchmarks.benchmark(
            op, own, dtype or "float32", train=train, **limits, **common.parse_settings(settings)
        )
    if as_json:
        common.print_json(report)
    else:
        common.print_table(benchmarks.HEADINGS, report.rows(), words=2)
        say(report.footer())
    if plot and shapes and len(shapes) > 1:
        plots.curves(report.curves(), "input values", f"{op}, on {report.hardware}", plot)
    elif plot:
        ratios = {r.case: (r.speedup, r.strongest) for r in report.results if r.strongest}
        plots.speedups(ratios, report.hardware, plot)
