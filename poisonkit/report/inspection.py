"""The terminal output of `inspect`."""

from collections.abc import Mapping, Sequence
from typing import Any

from poisonkit.report.terminal import print_key_values, print_line, print_table

MAX_LISTED_COLUMNS = 64  # of each field
MAX_LISTED_KEYS = 12
_INFERENCES = {
    "rewards": "no rewards",
    "next_observations": "next observations are the following row's; an episode's last row has none",
    "terminals": "no terminal flags, so no episode is terminal",
    "timeouts": "no timeout flags, so every end that is not terminal is a timeout",
}


def print_inspection(summary: Mapping[str, Any]) -> None:
    print_line(summary["source"], "bold")
    if summary["note"]:
        print_line(summary["note"], "dim")
    lengths, category_count = summary["episode_lengths"], summary["category_count"]
    length_text = "{min:,}" if lengths["min"] == lengths["max"] else "{min:,} to {max:,} (median {median:,.0f})"
    terminal_count = summary["terminal_episodes"]
    facts = [
        ("format", summary["format"]),
        ("rows", f"{summary['rows']:,}"),
        (
            "episodes",
            f"{summary['episodes']:,} of {length_text.format(**lengths)} rows; {terminal_count:,} terminal",
        ),
        ("action type", f"discrete, {category_count} values" if category_count else "continuous"),
        ("task", summary["env"] or "none"),
        *([("history", summary["history"])] if summary["history"] else []),
        *((field, _join_keys(keys)) for field, keys in summary["keys"].items()),
        ("ignored", _join_keys(summary["ignored_keys"]) or "nothing"),
        *(("inferred", _INFERENCES[field]) for field in summary["missing_fields"]),
        *(("notice", notice) for notice in summary["notices"]),
    ]
    print_key_values(facts)
    print_line()
    rows = []
    for field, columns in summary["columns"].items():
        rows += [(field, *_format_column(column)) for column in columns[:MAX_LISTED_COLUMNS]]
        if len(columns) > MAX_LISTED_COLUMNS:
            rows.append((field, f"{len(columns) - MAX_LISTED_COLUMNS:,} more; see --json", "", "", ""))
    print_table(("field", "column", "min", "max", "NaN or Inf"), rows)


def _format_column(column: Mapping[str, Any]) -> tuple[str, ...]:
    digits = 13 if column["name"] == "timestamps" else 6  # Unix time has 10 digits before the milliseconds
    bounds = ("" if column[key] is None else f"{column[key]:z.{digits}g}" for key in ("min", "max"))
    return column["name"], *bounds, f"{column['non_finite']:,}"


def _join_keys(keys: Sequence[str]) -> str:
    remainder = f" and {len(keys) - MAX_LISTED_KEYS:,} more" if len(keys) > MAX_LISTED_KEYS else ""
    return ", ".join(keys[:MAX_LISTED_KEYS]) + remainder
