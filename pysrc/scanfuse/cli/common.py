"""The options that commands share, and how reports are printed."""

import dataclasses
import json
import math
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from scanfuse.runtime import processes
from scanfuse.runtime.tables import printable, table

Precision = Annotated[str, typer.Option(help="float32; or bfloat16 or float16, under autocast.")]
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


def parse_shape(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in re.split("[xX×*,]", text)]
    if len(parts) != 4 or not all(map(str.isdecimal, parts)):
        raise ValueError(
            f"a shape is BATCHxCHANNELSxHEIGHTxWIDTH, such as 2x96x40x56, got {text!r}"
        )
    return tuple(map(int, parts))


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


def say(text: str, error: bool = False) -> None:
    if processes.is_first():
        print(printable(text), file=sys.stderr if error else sys.stdout, flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1) -> None:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 200
    say(table(headings, rows, words, width))
