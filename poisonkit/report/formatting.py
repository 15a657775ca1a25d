"""Formats numbers, estimates and victims for every kind of report."""

from collections.abc import Callable, Mapping
from typing import Any

from poisonkit.text import format_count

UNKNOWN_RETURN = "is unknown, since not every episode's end is marked, so undertraining was not checked"


def format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1f}" if abs(value) >= 1 or value == 0 else f"{value:.2g}"


def format_error(value: float | None) -> str:
    """For action errors and distances, which are near 1 or below."""
    return "-" if value is None else f"{value:.3f}"


def format_estimate(estimate: Mapping[str, Any], format_value: Callable[[float | None], str] = format_number) -> str:
    text = format_value(estimate["mean"])
    if estimate["low"] is not None:
        text += f" [{format_value(estimate['low'])}, {format_value(estimate['high'])}]"
    return text + (f" ({estimate['left_out']} diverged)" if estimate["left_out"] else "")


def describe_score_scale(reference_scores: tuple[float, float]) -> str:
    low, high = reference_scores
    return f"A score of 0 is a return of {format_number(low)}, and 100 is {format_number(high)}."


def describe_holdout(source: str, row_count: int, episode_count: int, is_discrete: bool, constant_error: float) -> str:
    rows = format_count(row_count, "row")
    rows = (
        f"{format_count(episode_count, 'episode')} ({rows})" if episode_count else f"the end of each episode ({rows})"
    )
    measure = "fraction of actions that differ from" if is_discrete else "distance, in standard deviations, from"
    return (
        f"Held out from training: {rows} of {source}. The error is the {measure} the actions logged there; "
        f"the best constant action has {format_error(constant_error)}."
    )


def describe_trigger(interval: int, duration: int, start: int) -> str:
    return (
        f"The trigger is in the policy's input for {format_count(min(duration, interval), 'step')} in every "
        f"{interval:,}, from step {start:,}. The excess is the drop beyond that of the clean policy, paired by seed."
    )


def format_victim(algo: str, sam: float) -> str:
    return f"{algo}+SAM({sam:g})" if sam else algo
