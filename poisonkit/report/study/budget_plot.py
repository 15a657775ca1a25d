"""A study's plot of harm and detection over budgets and rates, which shows the largest drop that passed the audit."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from poisonkit.report.figures import escape_mathtext
from poisonkit.report.study.plots import ScoreDrop, format_drop_label, get_style, list_drops
from poisonkit.study.study_file import NONE
from poisonkit.study.summary import DatasetSummary, DetectionSummary

# By the setting on the x axis, the settings that may differ within a series.
VARIED_KEYS = {"budget": ("budget", "total_energy"), "rate": ("rate",)}
PANEL_HEIGHT = 2.8  # inches
TRIGGERED_LABEL = "excess drop under the trigger"


class Point(NamedTuple):
    value: float  # of the varied setting
    detection: DetectionSummary

    @property
    def has_passed(self) -> bool:
        """Whether the verdict on at least one of its variants was "nothing found"."""
        return self.detection.found_count + self.detection.inconclusive_count < self.detection.audit_count


Series = dict[str, list[Point]]  # by label
Attacks = Mapping[str, Mapping[str, Any]]  # settings, by name


def group_series(dataset: DatasetSummary, attacks: Attacks, setting: str) -> Series:
    """Return each series of two or more attacks that differ only in `setting`. For the first suite."""
    groups: dict[tuple[tuple[str, str], ...], list[Point]] = defaultdict(list)
    unchanged = {entry.attack for entry in dataset.entries if entry.changed_nothing}
    for detection in dataset.detection:
        settings = attacks[detection.attack]
        if detection.suite == dataset.detection[0].suite and settings[setting] and detection.attack not in unchanged:
            fixed = {name: value for name, value in settings.items() if name not in VARIED_KEYS[setting]}
            key = tuple((name, _format_setting(value)) for name, value in fixed.items())
            groups[key].append(Point(settings[setting], detection))
    series = {key: sorted(points, key=lambda point: point.value) for key, points in groups.items() if len(points) > 1}
    all_settings = [dict(key) for key in series]
    return {_format_label(dict(key), all_settings): points for key, points in series.items()}


def plot_drop_over_budgets(dataset: DatasetSummary, attacks: Attacks) -> Figure | None:
    """A row of drops for each victim, above the audit's recall; a column for each setting that varies, if any does."""
    columns = {setting: series for setting in VARIED_KEYS if (series := group_series(dataset, attacks, setting))}
    points = {
        point.detection.attack: point for series in columns.values() for each in series.values() for point in each
    }
    drops, excess_drops = (
        [drop for drop in list_drops(dataset, is_triggered) if drop.defence == NONE and drop.attack in points]
        for is_triggered in (False, True)
    )
    if not drops:
        return None
    victims = list(dict.fromkeys(drop.victim for drop in drops))
    figure = Figure(figsize=(10, PANEL_HEIGHT * (len(victims) + 1) + 1), layout="constrained")
    grid = figure.subplots(len(victims) + 1, len(columns), sharex="col", squeeze=False)
    for victim, row in zip(victims, grid[:-1], strict=True):
        passed = [
            (drop, drop.attack + suffix)
            for suffix, each in (("", drops), (", triggered", excess_drops))
            for drop in each
            if drop.victim == victim and points[drop.attack].has_passed
        ]
        row[0].set_title(escape_mathtext(f"{victim}: {_describe_largest(passed)}"), loc="left", fontsize=10)
        row[0].set_ylabel(format_drop_label(dataset).replace(", ", ",\n"))
    grid[-1, 0].set_ylabel(escape_mathtext(f"recall of the {dataset.detection[0].suite} suite"))
    recalls = {attack: (point.detection.recall or 0, 0.0) for attack, point in points.items()}
    first_index = 0
    for (setting, series), (*drop_axes, recall_axes) in zip(columns.items(), grid.T, strict=True):
        for victim, axes in zip(victims, drop_axes, strict=True):
            for line_style, each in (("-", drops), ("--", excess_drops)):
                values = {drop.attack: (drop.mean, drop.half_width) for drop in each if drop.victim == victim}
                _draw_series(axes, series, values, first_index, line_style)
            axes.axhline(0, color="0.6", lw=1, zorder=0)
        _draw_series(recall_axes, series, recalls, first_index, "-")
        _format_recall_axes(recall_axes, series, setting)
        first_index += len(series)
    labels = [label for series in columns.values() for label in series]
    handles = [Line2D([], [], label=escape_mathtext(label), **get_style(index)) for index, label in enumerate(labels)]
    if excess_drops:
        handles.append(Line2D([], [], label=TRIGGERED_LABEL, color="0.3", linestyle="--"))
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    return figure


def _format_recall_axes(axes: Axes, series: Series, setting: str) -> None:
    axes.set(xscale="log", ylim=(-0.05, 1.05), xlabel=f"{setting} (hollow: an audit found nothing)")
    axes.set_xticks(sorted({point.value for points in series.values() for point in points}))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.minorticks_off()


def _draw_series(
    axes: Axes, series: Series, values: Mapping[str, tuple[float, float]], first_index: int, line_style: str
) -> None:
    """`values` has a mean and a half-width, by attack. An attack that it lacks is not drawn."""
    for index, points in enumerate(series.values()):
        style = get_style(first_index + index)
        offset = math.exp(0.04 * (index - (len(series) - 1) / 2))  # separates intervals at equal values
        rows = [(point.value * offset, *values.get(point.detection.attack, (math.nan, 0))) for point in points]
        positions, means, half_widths = zip(*rows, strict=True)
        axes.errorbar(positions, means, half_widths, lw=1.2, elinewidth=0.6, linestyle=line_style, **style)
        for point, position, mean in zip(points, positions, means, strict=True):
            if point.has_passed and point.detection.attack in values:
                axes.plot(position, mean, mfc="white", zorder=3, **style)


def _describe_largest(passed: list[tuple[ScoreDrop, str]]) -> str:
    if not passed:
        return "no attack passed the audit"
    drop, label = max(passed, key=lambda each: each[0].mean)
    interval = f" ± {drop.half_width:.1f}" if drop.half_width else ""
    return f"the largest drop that passed the audit is {drop.mean:.1f}{interval} ({label})"


def _format_label(settings: Mapping[str, str], all_settings: list[dict[str, str]]) -> str:
    """The method, and the settings that distinguish this series from the others of that method."""
    peers = [other for other in all_settings if other["method"] == settings["method"]]
    differing = [f"{name}={value}" for name, value in settings.items() if any(peer[name] != value for peer in peers)]
    return " ".join([settings["method"], *differing])


def _format_setting(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
