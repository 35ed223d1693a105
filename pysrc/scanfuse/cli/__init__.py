"""The `scanfuse` command."""

import sys

import typer

from scanfuse.cli import measures, pictures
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
app.command()(measures.profile)
app.command()(pictures.upscale)
app.command()(pictures.restore)
app.command()(pictures.train)
app.command("eval")(pictures.evaluate)


def main(arguments: list[str] | None = None) -> None:
    try:
        with interruptible():
            app(arguments, prog_name="scanfuse")
    except (*FILE_ERRORS, TypeError) as error:
        who = "" if processes.is_first() else " (in another process)"
        sys.exit(f"scanfuse{who}: {error}")
