"""The export command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from scanfuse.cli import common
from scanfuse.cli.pictures import Force
from scanfuse.inference import exporting
from scanfuse.runtime import memory


def export(
    weights: Annotated[str, Argument(metavar="WEIGHTS", help="A checkpoint, or mambasr-tiny.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .onnx file.")],
    force: Force = False,
    as_json: common.Json = False,
) -> None:
    """Write a model as an ONNX file for any image size, and check it in onnxruntime."""
    report = exporting.export(weights, output, force=force)
    if as_json:
        common.print_json(report)
    else:
        common.say(
            f"wrote {report.path} ({memory.spell(report.bytes)}), which takes "
            f"{' and '.join(report.inputs)}. At {len(report.errors)} other sizes onnxruntime is "
            f"within {max(report.errors):.0e} of scanfuse."
        )
