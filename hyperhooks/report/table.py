"""Tables for the terminal, in which every cell stays plain text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hyperhooks.findings import printable


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()) -> None:
    """Print `rows` under `header`. The columns named in `numeric` are aligned to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        table.add_column(Text(title), justify="right" if title in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # a pipe gets whole lines
    console.print(table)
