"""The `scanfuse` command."""

import argparse
import os
import sys

import typer

from scanfuse.cli import exporting, measures, pictures, profiles
from scanfuse.cli.interrupt import interruptible
from scanfuse.inference.enhance import FILE_ERRORS
from scanfuse.runtime import processes

app = typer.Typer(
    help="Fused ops for vision state-space models, and two models built from them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(measures.info)
app.command()(measures.check)
app.command()(measures.bench)
app.command()(profiles.profile)
app.command()(pictures.upscale)
app.command()(pictures.restore)
app.command()(pictures.train)
app.command("eval")(pictures.evaluate)
app.command()(exporting.export)


def _without_local_rank(arguments: list[str] | None) -> list[str]:
    """torch.distributed.launch and DeepSpeed add this option to each process's command."""
    parser = argparse.ArgumentParser("scanfuse", add_help=False, allow_abbrev=False)
    parser.add_argument("--local-rank", "--local_rank", type=int)
    known, rest = parser.parse_known_args(arguments)
    if known.local_rank is not None and known.local_rank >= 0:
        os.environ.setdefault("LOCAL_RANK", str(known.local_rank))
    return rest


def main(arguments: list[str] | None = None) -> None:
    try:
        with interruptible():
            app(_without_local_rank(arguments), prog_name="scanfuse")
    except (*FILE_ERRORS, TypeError) as error:
        who = "" if processes.is_first() else " (in another process)"
        sys.exit(f"scanfuse{who}: {error}")
