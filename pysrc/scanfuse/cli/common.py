"""The options that commands share, and how reports are printed."""

import dataclasses
import json
import math
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import rich.box
import rich.console
import rich.table
import typer

from scanfuse.runtime import processes

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ... [default: a GPU if any]")]
Plot = Annotated[Path | None, typer.Option(help="Draw a chart to this .png, .svg or .pdf file.")]
Size = Annotated[str | None, typer.Option(metavar="WxH", help="The output's width and height.")]
Scale = Annotated[float | None, typer.Option(help="The factor on each side, such as 2.5.")]
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="mambasr or c2ssm.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="An argument of the model, such as width=32."),
]


def parse_size(text: str | None) -> tuple[int, int] | None:
    """WIDTHxHEIGHT, as (H, W)."""
    if text is None:
        return None
    match = re.fullmatch(r"\s*([1-9]\d*)\s*[xX×*]\s*([1-9]\d*)\s*", text)
    if not match:
        raise ValueError(f"a size is WIDTHxHEIGHT, such as 3840x2160, got {text!r}")
    return int(match[2]), int(match[1])


def _value(text: str) -> Any:
    if "," in text:
        return [_value(part) for part in text.strip("[]()").split(",")]
    text = text.strip()
    try:
        return json.loads("null" if text.lower() == "none" else text.lower())
    except json.JSONDecodeError:
        return text


def parse_settings(settings: Sequence[str] | None) -> dict[str, Any]:
    parts = [setting.partition("=") for setting in settings or ()]
    for name, equals, _ in parts:
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, got {name!r}")
    return {name.strip().replace("-", "_"): _value(value) for name, _, value in parts}


def _plain(value: Any) -> Any:
    """JSON has no infinity and no NaN, so those become null."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(report: Any) -> None:
    if processes.is_first():
        print(json.dumps(_plain(report)), flush=True)


def printable(text: str) -> str:
    """A file's name cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str, error: bool = False) -> None:
    if processes.is_first():
        print(printable(text), file=sys.stderr if error else sys.stdout, flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1) -> None:
    """The first `words` columns are text, and the rest figures."""
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="left" if number < words else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    if processes.is_first():
        width = None if sys.stdout.isatty() else 200
        rich.console.Console(markup=False, emoji=False, highlight=False, width=width).print(table)
