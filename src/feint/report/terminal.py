"""Summaries in the terminal. Names go in as `Text`, never as markup."""

from dataclasses import replace

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from feint.core.result import Result
from feint.core.text import printable

_STYLES = {"warning": "yellow", "figure": "bold", "work": "", "note": "dim"}


def print_summary(result: Result, title: str | None = None) -> None:
    """Print what `str(result)` says, styled and wrapped if standard output is a terminal."""
    console, summary = Console(), result.summary
    if title is not None:
        summary = replace(summary, title=printable(title))
    if not console.is_terminal:
        console.out(str(summary), highlight=False)
        return
    table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for kind, fact in summary.lines():
        value = Text.assemble((fact.value, _STYLES[kind]), (f"  {fact.detail}".rstrip(), "dim"))
        table.add_row(Text(fact.name, _STYLES[kind]), value)
    console.print(Text(summary.title, "bold"), Padding(table, (0, 0, 0, 2), expand=False))
