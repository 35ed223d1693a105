"""The commands that measure: info, check, bench and profile."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from scanfuse.cli import common
from scanfuse.cli.common import Device, Json, ModelName, Plot, Scale, Settings, Size, say
from scanfuse.measure import bench as benchmarks
from scanfuse.measure import check as checks
from scanfuse.measure import info as installation
from scanfuse.measure import profiling
from scanfuse.measure.dry_run import DryRun
from scanfuse.runtime import memory, plots
from scanfuse.runtime.processes import pick_device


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
            cell = f"{v.output_error:.0e} / {v.gradient_error:.0e}" + (
                "" if v.passed else " FAILED"
            )
            rows.setdefault(v.op, {})[v.backend] = cell
        common.print_table(
            ["op", *names], [[op, *(row.get(n, "") for n in names)] for op, row in rows.items()]
        )
        limits = f"{checks.OUTPUT_TOLERANCE:.0e} / {checks.GRADIENT_TOLERANCE:.0e}"
        say(f"Relative errors of outputs / gradients; the limits are {limits}.")
        say(f"{len(verdicts) - failed} passed, {failed} failed.")
    if failed:
        raise typer.Exit(1)


def bench(
    op: Annotated[
        str | None, Argument(help="scan, cluster, ffn, fourier, c2ssm, ... [default: all]")
    ] = None,
    small: Annotated[bool, Option("--small", help="Shrink the shapes, for a quick look.")] = False,
    sweep: Annotated[bool, Option("--sweep", help="Draw the shapes from --seed.")] = False,
    seed: int = 0,
    match: Annotated[str, Option(help="Keep the cases whose names contain this.")] = "",
    compiled: Annotated[
        bool, Option("--compile/--no-compile", help="Time torch.compile too.")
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
    settings = {"match": match, "compiled": compiled, "max_seconds": max_seconds, "device": device}
    report = benchmarks.bench(op, small=small, sweep=seed if sweep else None, **settings)  # type: ignore[arg-type]
    if as_json:
        common.print_json(report)
    else:
        common.print_table(benchmarks.HEADINGS, report.rows(), words=2)
        say(report.footer())
    if plot:
        plots.speedups(
            {r.case: r.speedup for r in report.results if r.speedup > 0}, report.hardware, plot
        )


def _print_measured(result: profiling.Profile) -> None:
    rows = [
        [s.layer, f"{s.seconds * 1e3:,.1f} ms", memory.spell(s.peak_bytes)] for s in result.layers
    ]
    common.print_table(["layer", "time", "peak memory"], rows)


def _print_counted(result: DryRun) -> None:
    kinds = sorted(result.product_flops)
    headings = ["layer", "peak memory", "launches", "ours", "GB moved", "waits"]
    rows = [
        [
            counts.layer,
            memory.spell(counts.peak_bytes),
            f"{counts.launches:,}",
            f"{counts.own_launches:,}",
            f"{counts.bytes_moved / 1e9:,.3f}",
            f"{counts.host_syncs:,}",
            *(f"{counts.product_flops.get(kind, 0) / 1e9:,.2f}" for kind in kinds),
        ]
        for counts in (*result.layers, result)
    ]
    common.print_table([*headings, *(f"{kind} GFLOP" for kind in kinds)], rows)


def profile(
    model: ModelName,
    image: Annotated[Path | None, Argument(help="[default: noise]")] = None,
    size: Size = None,
    scale: Scale = None,
    weights: Annotated[
        str | None, Option(metavar="FILE", help="[default: initial weights]")
    ] = None,
    settings: Settings = None,
    train: Annotated[bool, Option("--train", help="Run the backward pass too.")] = False,
    depth: Annotated[int, Option(min=1, help="How many parts of a layer's name count.")] = 1,
    batch: Annotated[int, Option(min=1, help="How many copies of the image run at once.")] = 1,
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
    autocast: Annotated[
        bool, Option("--autocast", help="Keep float32 weights, and autocast to --dtype.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Count what a GPU would do, on any machine.")
    ] = False,
    device: Device = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Measure a model's time and true peak memory, in total and per layer."""
    plots.check_name(plot)
    if dry_run and plot:
        raise ValueError("a dry run has no times to plot")
    result, source, output = profiling.profile_model(
        model,
        image,
        common.parse_size(size),
        scale,
        weights=weights,
        config=common.parse_settings(settings),
        train=train,
        depth=depth,
        batch=batch,
        dtype=dtype,
        autocast=autocast,
        dry_run=dry_run,
        device=device,
    )
    sizes = [f"{width}x{height}" for height, width in (source, output)]
    parts = [model, " to ".join(dict.fromkeys(sizes)), *[f"batch {batch}"] * (batch > 1)]
    parts += [dtype + " autocast" * autocast] * (dtype != "float32")
    title = ", ".join([*parts, "training" if train else "forward"])
    hardware = "a GPU (counted, not run)" if dry_run else installation.describe(pick_device(device))
    if as_json:
        common.print_json(
            {"case": title, "weights": weights or "initial", "hardware": hardware, **vars(result)}
        )
    else:
        peak, resident = memory.spell(result.peak_bytes), memory.spell(result.resident_bytes)
        if isinstance(result, DryRun):
            _print_counted(result)
            total = f"peak {peak} above the {resident} of weights and input"
        else:
            _print_measured(result)
            total = f"{result.seconds:.2f} s; peak {peak} above the {resident} in use at the start"
        for layer, reason in result.unfused.items():
            say(f"{layer} left the fused path: {reason}")
        say(f"{title}, with {weights or 'initial weights (no --weights)'}, on {hardware}")
        say(f"{result.multiply_adds / 1e9:,.3f} G multiply-adds; {total}")
    if plot and isinstance(result, profiling.Profile):
        plots.memory_over_time(result.timeline, title, plot)
