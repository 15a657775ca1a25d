"""Tables and lines for a terminal. Text from a user's file is only ever shown as text."""

import shlex
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def escape_control_characters(text: object) -> str:
    """With control characters escaped, so that none can move the cursor or recolour the screen."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def print_line(text: object = "", style: str = "") -> None:
    Console().print(Text(escape_control_characters(text), style), soft_wrap=True)


def print_key_values(facts: Iterable[tuple[str, object]]) -> None:
    """One line each, left to the terminal to wrap, so that a path can be copied whole."""
    lines = [(escape_control_characters(name), escape_control_characters(value)) for name, value in facts]
    width = max((len(name) for name, _ in lines), default=0)
    for name, value in lines:
        Console().print(Text.assemble((name.ljust(width + 2), "bold"), value), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(escape_control_characters(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:  # a log has no width to fold its lines to
        console.width = 1_000
    console.print(table)


def print_next_command(*words: object) -> None:
    """A suggested next command, quoted so that it can be pasted."""
    print_line()
    print_line(f"Next: poisonkit {shlex.join(map(str, words))}", "bold")
