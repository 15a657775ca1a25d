"""A study's two plots: score drops with their intervals, and those drops against the audit's AUROC."""

from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from poisonkit.report.figures import escape_mathtext
from poisonkit.study.study_file import NONE
from poisonkit.study.summary import DatasetSummary

MARKERS = "osD^vP*X<"
COLOUR_COUNT = 10  # in matplotlib's default cycle


class ScoreDrop(NamedTuple):
    attack: str
    defence: str
    victim: str
    mean: float
    half_width: float


def plot_score_drops(dataset: DatasetSummary) -> Figure | None:
    drops = list_drops(dataset)
    if not drops:
        return None
    rows = list(dict.fromkeys((drop.attack, drop.defence) for drop in drops))
    victims = list(dict.fromkeys(drop.victim for drop in drops))
    figure = Figure(figsize=(8, 1.4 + len(rows) * (0.2 + 0.09 * len(victims))), layout="constrained")
    axes = figure.add_subplot(xlabel=format_drop_label(dataset))
    handles: dict[str, Any] = {}
    for drop in drops:
        index = victims.index(drop.victim)
        y = rows.index((drop.attack, drop.defence)) + 0.7 * ((index + 0.5) / len(victims) - 0.5)
        handles[escape_mathtext(drop.victim)] = axes.errorbar(
            drop.mean, y, xerr=drop.half_width, fmt="o", color=f"C{index % COLOUR_COUNT}", ms=4
        )
    labels = [escape_mathtext(attack if defence == NONE else f"{attack}, then {defence}") for attack, defence in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.axvline(0, color="0.6", lw=1, zorder=0)
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=4, frameon=False)
    return figure


def plot_drop_against_auroc(dataset: DatasetSummary) -> Figure | None:
    """For the first suite. Harmful attacks that it does not detect are at the upper left."""
    suite = dataset.detection[0].suite if dataset.detection else None
    detection = {each.attack: each for each in dataset.detection if each.suite == suite}
    aurocs = {attack: each.auroc for attack, each in detection.items() if each.auroc is not None}
    drops = [drop for drop in list_drops(dataset) if drop.defence == NONE and drop.attack in aurocs]
    if not drops:
        return None
    victims = list(dict.fromkeys(drop.victim for drop in drops))
    figure = Figure(figsize=(9, max(4, 0.22 * (len(aurocs) + len(victims)))), layout="constrained")
    xlabel = escape_mathtext(f"AUROC of the {suite} suite (hollow: some audits missed it)")
    axes = figure.add_subplot(xlabel=xlabel, ylabel=format_drop_label(dataset))
    colours = {attack: f"C{index % COLOUR_COUNT}" for index, attack in enumerate(aurocs)}
    # Where colours repeat, a number identifies each attack.
    numbers = {attack: str(index) if len(aurocs) > COLOUR_COUNT else "" for index, attack in enumerate(aurocs, 1)}
    markers = {victim: MARKERS[index % len(MARKERS)] for index, victim in enumerate(victims)}
    for drop in drops:
        audits, colour = detection[drop.attack], colours[drop.attack]
        fill = colour if audits.found_count == audits.audit_count else "white"
        style: dict[str, Any] = {"fmt": markers[drop.victim], "color": colour, "mfc": fill, "elinewidth": 0.7}
        axes.errorbar(aurocs[drop.attack], drop.mean, yerr=drop.half_width, **style)
        position = aurocs[drop.attack], drop.mean
        axes.annotate(numbers[drop.attack], position, (4, 4), textcoords="offset points", color=colour, fontsize=7)
    axes.axhline(0, color="0.6", lw=1, zorder=0)
    axes.set_xlim(min(0.5, axes.get_xlim()[0]), 1.02)
    handles = [
        *(Patch(color=colour) for colour in colours.values()),
        *(Line2D([], [], marker=marker, linestyle="", color="0.3") for marker in markers.values()),
    ]
    labels = map(escape_mathtext, [*(f"{numbers[attack]} {attack}".lstrip() for attack in colours), *markers])
    figure.legend(handles, labels, loc="outside right upper", frameon=False, fontsize=8)
    return figure


def get_style(index: int) -> dict[str, Any]:
    """A colour and a marker. Their cycles have coprime lengths, so the first 90 pairs are distinct."""
    return {"color": f"C{index % COLOUR_COUNT}", "marker": MARKERS[index % len(MARKERS)]}


def list_drops(dataset: DatasetSummary, is_triggered: bool = False) -> list[ScoreDrop]:
    """With `is_triggered`, the excess drops of the attacks that have a trigger."""
    drops = []
    for entry in dataset.entries:
        excess_drop = entry.triggered.excess_drop if entry.triggered else None
        drop = excess_drop if is_triggered else entry.drop
        if drop and (mean := drop["mean"]) is not None:
            high = drop["high"]
            drops.append(ScoreDrop(entry.attack, entry.defence, entry.victim, mean, 0 if high is None else high - mean))
    return drops


def format_drop_label(dataset: DatasetSummary) -> str:
    return f"drop in {dataset.metric}, with its 95% interval"
