"""Counts and lists, as messages and reports write them."""

from collections.abc import Sequence

MAX_LISTED_COUNT = 6


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (int(count) != 1)}"


def format_list(items: Sequence[str]) -> str:
    if len(items) > MAX_LISTED_COUNT:
        items = [*items[: MAX_LISTED_COUNT - 1], f"{len(items) - MAX_LISTED_COUNT + 1:,} more"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else items[0]
