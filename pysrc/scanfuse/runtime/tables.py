"""Reports as text."""

import io
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """A file's name cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def giga(count: int | None) -> str:
    return "" if count is None else f"{count / 1e9:,.3f}"


def table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1, width: int = 200
) -> str:
    """The first `words` columns are text, and the rest figures."""
    import rich.box
    import rich.console
    import rich.table

    made = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, heading in enumerate(headings):
        made.add_column(
            printable(heading), justify="left" if number < words else "right", overflow="fold"
        )
    for row in rows:
        made.add_row(*map(printable, row))
    text = io.StringIO()
    rich.console.Console(
        file=text, markup=False, emoji=False, highlight=False, width=width, force_jupyter=False
    ).print(made)
    return text.getvalue().rstrip("\n")
