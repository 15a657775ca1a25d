"""The figure in docs/performance.md."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from poisonkit.report.figures import write_figure

PEER_LABELS = {"jax": "the faster JAX peer", "d3rlpy": "d3rlpy"}
BAR_WIDTH = 0.27


def plot_training_ratios(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    """One panel per kind of peer that was timed. Bars are medians over the windows, and whiskers their range."""
    panels = {peer: compared for peer in PEER_LABELS if (compared := [row for row in rows if row[f"{peer}_ratio"]])}
    if not panels:
        return
    figure = Figure(figsize=(8, 3 * len(panels)), layout="constrained")
    colors = {members: f"C{index}" for index, members in enumerate(sorted({row["members"] for row in rows}))}
    legend_bars = {}
    for axes, (peer, compared) in zip(figure.subplots(len(panels), squeeze=False).flat, panels.items(), strict=True):
        groups: dict[str, list[Mapping[str, Any]]] = {}
        for row in compared:
            label = row["algo"] if row["variant"] == "default" else f"{row['algo']}\n{row['variant']}"
            groups.setdefault(label, []).append(row)
        for group_index, group in enumerate(groups.values()):
            for bar_index, row in enumerate(group):
                ratio, low, high = (row[f"{peer}_ratio{suffix}"] for suffix in ("", "_min", "_max"))
                x = group_index + (bar_index - (len(group) - 1) / 2) * BAR_WIDTH
                bars = axes.bar(x, ratio, BAR_WIDTH, yerr=[[ratio - low], [high - ratio]], color=colors[row["members"]])
                axes.bar_label(bars, fmt="%.2f", fontsize=8, padding=2)
                legend_bars[row["members"]] = bars
        axes.set_xticks(range(len(groups)), list(groups))
        axes.set_ylabel(f"steps a second, as a ratio\nto {PEER_LABELS[peer]}")
        axes.axhline(1, color="0.4", lw=1, zorder=0)
        axes.margins(y=0.12)
    member_counts = sorted(legend_bars)
    labels = ["1 member" if members == 1 else f"{members} members" for members in member_counts]
    handles = [legend_bars[members] for members in member_counts]
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False)
    write_figure(figure, path)
