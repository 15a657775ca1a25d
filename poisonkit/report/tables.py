"""One table, as Markdown or LaTeX."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from poisonkit.report.terminal import escape_control_characters

LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{char: "\\" + char for char in "&%$#_{}"},
    **{char: "{" + char + "}" for char in "[]*"},  # at the start of a row, these would be read as part of \\
}


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_|<>&~$#!]|(?<=\])[(\[:]", r"\\\g<0>", escape_control_characters(text))


def format_markdown(table: Table) -> str:
    grid = [map(escape_markdown, table.headers), ["---"] * len(table.headers)] + [
        map(escape_markdown, row) for row in table.rows
    ]
    lines = "\n".join(f"| {' | '.join(cells)} |" for cells in grid)
    return "\n\n".join([f"## {escape_markdown(table.title)}", lines, *map(escape_markdown, table.notes)]) + "\n"


def format_latex(table: Table) -> str:
    """Needs the booktabs package."""

    def escape_latex(text: str) -> str:
        return escape_control_characters(text).translate(str.maketrans(LATEX_ESCAPES))

    header, *rows = (" & ".join(map(escape_latex, cells)) + r" \\" for cells in (table.headers, *table.rows))
    caption = escape_latex(" ".join([f"{table.title}.", *table.notes]))
    start = [
        r"\begin{table}\centering\small",
        rf"\caption{{{caption}}}",
        rf"\begin{{tabular}}{{{'l' * len(table.headers)}}}",
    ]
    return "\n".join(
        [*start, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    )
