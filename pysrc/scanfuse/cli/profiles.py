"""The profile command."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from scanfuse.cli import common
from scanfuse.cli.common import Device, Json, Plot, Scale, say
from scanfuse.measure import info
from scanfuse.measure.dry_run import DryRun
from scanfuse.measure.profiling import Profile
from scanfuse.measure.subjects import profile_model
from scanfuse.runtime import memory, plots
from scanfuse.runtime.processes import pick_device
from scanfuse.runtime.tables import giga


class _Run(NamedTuple):
    variant: str
    sizes: str
    pixels: int
    result: Profile | DryRun


def _variants(settings: Sequence[str] | None) -> dict[str, dict[str, Any]]:
    """A name that is set several times gives a variant for each value, named by those."""
    values: dict[str, list[tuple[str, Any]]] = {}
    for setting in settings or ():
        ((name, value),) = common.parse_settings([setting]).items()
        values.setdefault(name, []).append((setting, value))
    choices = [
        dict(zip(values, choice, strict=True)) for choice in itertools.product(*values.values())
    ]
    return {
        " ".join(text for name, (text, _) in choice.items() if len(values[name]) > 1): {
            name: value for name, (_, value) in choice.items()
        }
        for choice in choices
    }


def _print_comparison(runs: Sequence[_Run]) -> None:
    rows = [
        [
            ", ".join(filter(None, (variant, sizes))),
            f"{result.launches:,}" if isinstance(result, DryRun) else f"{result.seconds:.2f} s",
            memory.spell(result.peak_bytes),
            giga(result.multiply_adds),
        ]
        for variant, sizes, _, result in runs
    ]
    cost = "launches" if isinstance(runs[0].result, DryRun) else "time"
    common.print_table(["case", cost, "peak memory", "G multiply-adds"], rows)


def _plot(runs: Sequence[_Run], title: str, path: Path) -> None:
    if len(runs) == 1 and isinstance(runs[0].result, Profile):
        return plots.memory_over_time(runs[0].result.timeline, title, path)
    lines: dict[str, list[plots.Point]] = {}
    for variant, _, pixels, result in runs:
        point = plots.Point(pixels, getattr(result, "seconds", None), result.peak_bytes)
        lines.setdefault(variant or "as set", []).append(point)
    plots.curves(lines, "output pixels", title, path)


def profile(
    model: Annotated[
        str, Argument(metavar="MODEL", help="mambasr, c2ssm or package.module:factory.")
    ],
    image: Annotated[Path | None, Argument(help="[default: noise]")] = None,
    sizes: Annotated[
        list[str] | None,
        Option("--size", metavar="WxH", help="The output's size. Several are compared."),
    ] = None,
    scale: Scale = None,
    weights: Annotated[
        str | None, Option(metavar="FILE", help="[default: initial weights]")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="NAME=VALUE",
            help="An argument of the model. Several values of one name are compared.",
        ),
    ] = None,
    train: Annotated[bool, Option("--train", help="Run the backward pass too.")] = False,
    depth: Annotated[int, Option(min=1, help="How many parts of a layer's name count.")] = 1,
    batch: Annotated[int, Option(min=1, help="How many copies of the image run at once.")] = 1,
    precision: common.Precision = "float32",
    dtype: Annotated[str, Option(help="Of the weights and the input themselves.")] = "float32",
    dry_run: Annotated[
        bool, Option("--dry-run", help="Count what a GPU would do, on any machine.")
    ] = False,
    device: Device = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Measure a model's time and true peak memory, in total and per layer."""
    plots.check_name(plot)
    wanted = [common.parse_size(size) for size in sizes] if sizes else [None]
    jobs = list(itertools.product(_variants(settings).items(), wanted))
    if dry_run and plot and len(jobs) == 1:
        raise ValueError("a dry run has no times to plot: give several sizes to plot its memory")
    options: dict[str, Any] = {"weights": weights, "train": train, "depth": depth, "batch": batch}
    autocast = precision != "float32"
    if autocast and dtype != "float32":
        raise ValueError("give either --precision, which keeps float32 weights, or --dtype")
    dtype = precision if autocast else dtype
    options |= {"dtype": dtype, "autocast": autocast, "dry_run": dry_run, "device": device}
    runs = []
    for (variant, config), size in jobs:
        result, source, output = profile_model(model, image, size, scale, config=config, **options)
        spelt = dict.fromkeys(f"{width}x{height}" for height, width in (source, output))
        runs.append(_Run(variant, " to ".join(spelt), output[0] * output[1], result))

    def title(*parts: str) -> str:
        how = [f"batch {batch}"] * (batch > 1) + [dtype + " autocast" * autocast] * (
            dtype != "float32"
        )
        return ", ".join(filter(None, [model, *parts, *how, "training" if train else "forward"]))

    hardware = "a GPU (counted, not run)" if dry_run else info.describe(pick_device(device))
    whole = title(runs[0].sizes) if len(runs) == 1 else title()
    if as_json:
        shared = {"weights": weights or "initial", "hardware": hardware}
        reports = [{"case": title(r.variant, r.sizes), **shared, **vars(r.result)} for r in runs]
        common.print_json(reports[0] if len(runs) == 1 else reports)
    else:
        say(str(runs[0].result)) if len(runs) == 1 else _print_comparison(runs)
        using = "" if ":" in model else f", with {weights or 'initial weights (no --weights)'}"
        say(f"{whole}{using}, on {hardware}")
    if plot:
        _plot(runs, whole, plot)
