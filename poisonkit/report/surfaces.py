"""Reward surfaces, as a plot and in the terminal."""

from pathlib import Path

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from poisonkit.evaluate.reward_surface import SurfacesSummary, SurfaceSummary
from poisonkit.report.figures import escape_mathtext, write_figure
from poisonkit.report.formatting import format_number, format_victim
from poisonkit.report.terminal import print_line, print_table

MAX_COLUMNS = 3


def write_surfaces(summary: SurfacesSummary, path: Path) -> None:
    surfaces, axis = summary.surfaces, summary.axis
    columns = min(len(surfaces), MAX_COLUMNS)
    rows = -(-len(surfaces) // columns)
    figure = Figure(figsize=(4 * columns + 1, 4.2 * rows), layout="constrained")
    returns = np.array([surface.returns for surface in surfaces])
    scale = Normalize(np.nanmin(returns), np.nanmax(returns))
    for index, surface in enumerate(surfaces, 1):
        axes = figure.add_subplot(rows, columns, index, aspect=1, xlabel="direction 1", ylabel="direction 2")
        mesh = axes.pcolormesh(axis, axis, surface.returns, norm=scale)
        axes.plot(0, 0, "r+")
        metrics = f"mean drop {format_number(surface.mean_drop)}, roughness {format_number(surface.roughness)}"
        axes.set_title(
            f"{escape_mathtext(_format_label(surface))}\n{escape_mathtext(surface.source)}\n{metrics}", fontsize=10
        )
    figure.colorbar(mesh, ax=figure.axes, shrink=0.8, label=escape_mathtext(f"mean return on {summary.env}"))
    write_figure(figure, path)


def print_surfaces(summary: SurfacesSummary) -> None:
    metrics = ("centre", "mean_drop", "roughness")
    rows = [
        (_format_label(each), each.source, *(format_number(getattr(each, key)) for key in metrics))
        for each in summary.surfaces
    ]
    print_table(("policy", "trained on", "return", "mean drop", "roughness"), rows)
    print_line("Mean drop: the return at the centre minus the mean over the grid.")
    print_line("Roughness: the mean absolute difference between adjacent points.")
    print_line(
        "Nearer zero is flatter, but a policy with little return has little to lose. Each is from one random plane."
    )
    print_line(f"Wrote {summary.out}")


def _format_label(surface: SurfaceSummary) -> str:
    return f"{format_victim(surface.algo, surface.sam)}, seed {surface.seed}"
