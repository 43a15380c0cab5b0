"""Prints tables and JSON. Every cell is plain text, whatever a model has put in it."""

import json
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ._text import printable


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def show_table(
    title: str, headers: Sequence[str], rows: Iterable[Sequence[object]], *, numeric: bool = False
) -> None:
    """Print the rows, if there are any. A column that is blank throughout is left out."""
    console = Console()

    def cell(value: object) -> Text:
        encoded = printable(str(value)).encode(console.encoding, "backslashreplace")
        return Text(encoded.decode(console.encoding))

    cells = [[*map(cell, row)] for row in rows]
    if not cells:
        return
    shown = [at for at in range(len(headers)) if any(row[at] for row in cells)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, show_header=any(headers))
    for at in shown:
        table.add_column(headers[at], justify="right" if numeric else "left", overflow="fold")
    for row in cells:
        table.add_row(*(row[at] for at in shown))
    console.print(cell(title), style="bold")
    console.print(table, "")
