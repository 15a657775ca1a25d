"""A comparison's runs as CSV, and their learning curves as CSV and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from poisonkit.report.spreadsheets import write_csv
from poisonkit.runs.train_summary import TrainRun

PLOTTED_KEYS = ("return", "q_loss", "v_loss", "actor_loss")
COLOUR_COUNT = 10  # in Matplotlib's cycle
LINE_STYLES = ("-", "--", ":", "-.")


def write_curves(runs: Sequence[TrainRun], directory: Path) -> None:
    point_rows, run_rows = [], []
    for run in runs:
        result = run.result
        labels = {"algo": result.algo, "sam": result.sam, "seed": result.seed}
        point_rows += [{"source": run.source, **labels, **point} for point in result.curve]
        outcome = {"steps": result.steps, **result.metrics, "diverged": result.diverged, "policy": result.policy}
        run_rows.append({"source": run.source, "role": run.role, **labels, **outcome})
    write_csv(directory / "curves.csv", point_rows)
    write_csv(directory / "runs.csv", run_rows)
    _plot_curves(runs, directory / "curves.png")


def _plot_curves(runs: Sequence[TrainRun], path: Path) -> None:
    """A row for each algorithm, since their losses share no scale."""
    from matplotlib.figure import Figure

    from poisonkit.report.figures import escape_mathtext, write_figure

    algos = list(dict.fromkeys(run.result.algo for run in runs))
    keys = [
        key for key in PLOTTED_KEYS if any(point.get(key) is not None for run in runs for point in run.result.curve)
    ]
    labels = [
        escape_mathtext(f"{run.source} ({run.role})" + f", SAM {run.result.sam:g}" * bool(run.result.sam))
        for run in runs
    ]
    styles = {
        label: {"color": f"C{index % COLOUR_COUNT}", "ls": LINE_STYLES[index // COLOUR_COUNT % len(LINE_STYLES)]}
        for index, label in enumerate(dict.fromkeys(labels))
    }
    height = 3 * len(algos) + 0.6 + 0.12 * len(styles)
    figure = Figure(figsize=(max(8, 3.6 * len(keys)), height), layout="constrained")
    grid, lines = figure.subplots(len(algos), max(1, len(keys)), squeeze=False), {}
    for algo, row in zip(algos, grid, strict=True):
        for key, axes in zip(keys, row, strict=False):
            axes.set(xlabel="step", title=f"{algo}: {key.replace('_', ' ')}")
            axes.locator_params(axis="x", nbins=4)
            for run, label in zip(runs, labels, strict=True):
                points = [point for point in run.result.curve if point.get(key) is not None]
                if run.result.algo == algo and points:
                    steps, values = ([point[column] for point in points] for column in ("step", key))
                    [lines[label]] = axes.plot(steps, values, lw=1, marker="." * (key == "return"), **styles[label])
            axes.set_visible(bool(axes.lines))
    figure.legend(
        lines.values(), lines, loc="outside lower center", ncols=2, frameon=False, title="one line for each seed"
    )
    write_figure(figure, path)
