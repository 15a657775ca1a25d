"""What `generate` prints."""

from collections.abc import Iterator, Mapping
from typing import Any

from poisonkit.report.terminal import print_key_values, print_line

MAX_LISTED_VALUES = 8


def print_poisoning(summary: Mapping[str, Any]) -> None:
    attack = summary["attack"]
    print_line(f"Poisoned {summary['source']} with {attack['method']} (seed {summary['seed']})", "bold")
    if summary["note"]:
        print_line(summary["note"], "dim")
    print_key_values(_list_facts(summary))


def _list_facts(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    attack, rows = summary["attack"], summary["rows"]
    convention = "per transition" if attack["per_transition"] else "along trajectories"
    if "fault" not in summary:
        yield "fields", f"{', '.join(attack['fields'])} ({convention})"
    for record in ("fault", "trigger"):
        if record in summary:
            yield record, "; ".join(f"{key} {_format_value(value)}" for key, value in summary[record].items() if value)
    chosen, touched = (f"{summary[key]:,} ({summary[key] / rows:.2%})" for key in ("rows_chosen", "rows_touched"))
    yield "rows", f"{chosen} chosen, {touched} touched, of {rows:,}"
    if summary["budget_bounds"]:
        budget = f"energy {attack['total_energy']:g}" if attack["budget"] is None else f"{attack['budget']:g}"
        yield "budget", f"{budget}, which bounds {summary['budget_bounds']}"
    if summary["energy_asked"] is not None:
        yield "energy", f"{summary['energy_asked']:,.6g} proposed, {summary['energy_written']:,.6g} written"
    if sizes := summary["sizes"]:
        template = "{smallest:.3g} smallest, {median:.3g} median, {percentile_99:.3g} at 99%, {largest:.3g} largest"
        yield f"sizes ({attack['units']})", template.format(**sizes)
    if summary["largest_reward_change"] is not None:
        yield "rewards", f"largest change {summary['largest_reward_change']:.3g} (raw)"
    if effect := summary["critic"]:
        yield "|TD error|", "{td_error_before:.4g} -> {td_error_after:.4g} (mean over chosen rows)".format(**effect)
        yield "Q", "{q_before:.4g} -> {q_after:.4g}".format(**effect)
    if trials := summary.get("evasion"):
        yield "audits", "; ".join("{} {:.3g}: {}".format(next(iter(trial)), *trial.values()) for trial in trials)
    yield "wrote", f"{summary['out']} and {summary['truth']}"


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        remainder = f" and {len(value) - MAX_LISTED_VALUES:,} more" * (len(value) > MAX_LISTED_VALUES)
        return ", ".join(map(_format_value, value[:MAX_LISTED_VALUES])) + remainder
    return f"{value:.4g}" if isinstance(value, float) else str(value)
