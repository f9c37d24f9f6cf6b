"""The console that commands print to."""

import math

from rich import box
from rich.console import Console
from rich.table import Column, Table

# Paths and names are the user's text: brackets in them are not markup, and a wrapped path cannot be copied.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def new_table(*headings: str) -> Table:
    """A heading that starts with ">" aligns its column to the right."""
    columns = (Column(each.removeprefix(">"), justify="right" if each[0] == ">" else "left") for each in headings)
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)


def scores_table(ne: float, auc: float, twa: dict[str, float | None]) -> Table:
    """The first rows of a summary. There are none if nothing was evaluated."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    if not math.isnan(ne):
        table.add_row("NE", f"{ne:.4f}")
        table.add_row("AUC", f"{auc:.4f}")
        for name, mean in twa.items():
            table.add_row(f"TWA {name}", "no weight" if mean is None else f"{mean:.4f}")
    return table


def print_table(table: Table) -> None:
    """At its full width: squeezed into a narrow terminal or a log, it would lose digits."""
    table.width = console.measure(table, options=console.options.update(max_width=1000)).maximum
    console.print(table)
