"""Plots the suspect column of a finding against normal episodes."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from poisonkit.audit.causes import Cause, get_base_field
from poisonkit.audit.columns import get_table
from poisonkit.audit.repairs import InvertAffine, PermuteColumns
from poisonkit.audit.results import Audit
from poisonkit.audit.transitions import Transitions, sample_rows
from poisonkit.data.schema import FIELDS
from poisonkit.defences.transforms import invert_values
from poisonkit.report.figures import escape_mathtext

NORMAL_COLOUR, SUSPECT_COLOUR, FLAGGED_COLOUR, REPAIRED_COLOUR = "#aab6c2", "#37474f", "#c62828", "#1565c0"
NORMAL_EPISODE_COUNT = 8
MAX_STEP_COUNT = 500  # of the left panel
DETAIL_RADIUS = 20  # rows on each side, in the right panel
MAX_MAGNITUDE = 1e30  # matplotlib overflows on the range of larger values
MAX_LINEAR_RATIO = 300  # between suspect and normal magnitudes; above it, the axis is logarithmic beyond the normal


def plot_finding(audit: Audit, cause: Cause) -> Figure:
    """Left: one affected episode among normal ones. Right: the same after its repair, or the rows near the defect."""
    data, finding = audit.case.data, cause.main_finding
    field, column = _select_column(data, cause)
    values = get_table(data, field)[:, column].astype(float)
    values = np.where(np.isfinite(values), values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), np.nan)
    finding_rows = finding.list_rows(data)
    episode, rows = _select_suspect_rows(data, finding_rows)
    normal_rows = _select_normal_rows(data, cause.row_mask, episode, rows)
    normal_values = np.where(cause.row_mask | audit.flagged, np.nan, values)

    figure = Figure(figsize=(9, 2.9), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    left.set(title=f"Episode {episode}", ylabel=escape_mathtext(data.schema.get_column_names(field)[column])[:40])
    steps = data.episodes.row_steps
    _draw_normal_episodes(left, data, normal_values, normal_rows)
    _draw_suspect_rows(left, steps[rows], values[rows], cause.row_mask[rows], cause.is_error)
    limit = max((np.nanmax(np.abs(normal_values[item]), initial=0) for item in normal_rows), default=0)
    if limit and np.nanmax(np.abs(values[rows]), initial=0) > MAX_LINEAR_RATIO * limit:
        left.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(limit)), linscale=3)
        left.yaxis.get_major_locator().set_params(numticks=7)

    columns = finding.list_columns(data)
    if isinstance(finding.repair, InvertAffine | PermuteColumns) and column in columns:
        rows = np.intersect1d(rows, finding_rows)
        repaired = invert_values(get_table(data, field), finding.repair, rows, columns)[:, list(columns).index(column)]
        _draw_normal_episodes(right, data, normal_values, normal_rows)
        right.plot(steps[rows], repaired, color=REPAIRED_COLOUR, linewidth=1.2, label="repaired")
        right.set(title="After the repair")
    else:
        _draw_detail(right, data, cause, values, int(np.intersect1d(rows, finding_rows)[0]))
    handles = {
        label: handle for axes in (left, right) for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5, frameon=False, fontsize="small")
    for axes in (left, right):
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.title.set_fontsize("medium")
    return figure


def _select_column(data: Transitions, cause: Cause) -> tuple[str, int]:
    """Of the columns that the cause names, return the one whose values and steps are the least like the other rows'."""
    field = get_base_field(cause.main_finding)
    field = field if field in FIELDS else "observations"
    table, rng = get_table(data, field), np.random.default_rng(0)
    columns = np.array(cause.list_columns() or range(table.shape[1]))
    normal_mask = data.finite & ~cause.row_mask
    if len(columns) == 1 or not normal_mask.any():
        return field, int(columns[0])
    samples = sample_rows(cause.row_mask, 500, rng), sample_rows(normal_mask, 2000, rng)
    with np.errstate(all="ignore"):
        suspect, normal = (table[np.ix_(rows, columns)].astype(float) for rows in samples)
        suspect_next, normal_next = (table[np.ix_((rows + 1) % len(data), columns)] for rows in samples)
        centre = np.median(normal, axis=0)
        pairs = (suspect - centre, normal - centre), (suspect_next - suspect, normal_next - normal)
        ratios = [np.abs(first) / (np.quantile(np.abs(second), 0.9, axis=0) + 1e-30) for first, second in pairs]
        scores = sum(np.log1p(np.nan_to_num(ratio, nan=MAX_MAGNITUDE)).mean(axis=0) for ratio in ratios)
    return field, int(columns[np.argmax(scores)])


def _select_suspect_rows(data: Transitions, finding_rows: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the episode with most of `finding_rows`, and up to MAX_STEP_COUNT of its rows around the first one."""
    episodes = data.episodes.row_episodes[finding_rows]
    episode = int(np.bincount(episodes).argmax())
    start, stop = data.episodes.starts[episode], data.episodes.stops[episode]
    start = max(start, min(finding_rows[episodes == episode][0] - MAX_STEP_COUNT // 4, stop - MAX_STEP_COUNT))
    return episode, np.arange(start, min(stop, start + MAX_STEP_COUNT))


def _select_normal_rows(data: Transitions, row_mask: np.ndarray, episode: int, rows: np.ndarray) -> list[np.ndarray]:
    """Return the rows of the least affected other episodes, at the steps of `rows` if they are long enough."""
    episodes = data.episodes
    fractions = episodes.sum_by_episode(row_mask) / episodes.lengths
    order = np.lexsort((np.random.default_rng(0).random(len(episodes)), fractions))
    order = order[(order != episode) & (fractions[order] < 1)][:NORMAL_EPISODE_COUNT]
    first_step = episodes.row_steps[rows[0]]
    starts = episodes.starts[order] + np.where(episodes.lengths[order] > first_step, first_step, 0)
    return list(map(np.arange, starts, np.minimum(episodes.stops[order], starts + len(rows))))


def _draw_normal_episodes(axes: Axes, data: Transitions, values: np.ndarray, normal_rows: list[np.ndarray]) -> None:
    for rows in normal_rows:
        style = "." if len(rows) == 1 else "-"
        axes.plot(
            data.episodes.row_steps[rows],
            values[rows],
            style,
            color=NORMAL_COLOUR,
            linewidth=0.7,
            label="normal episodes",
        )
    axes.set(xlabel="step in the episode")


def _draw_suspect_rows(
    axes: Axes, positions: np.ndarray, values: np.ndarray, row_mask: np.ndarray, is_error: bool
) -> None:
    axes.plot(positions, values, color=SUSPECT_COLOUR, linewidth=1, label=None if row_mask.all() else "other rows")
    size, label = 6 if row_mask.sum() < 50 else 2, "flagged rows" if is_error else "rows of the warning"
    axes.plot(
        positions,
        np.where(row_mask, values, np.nan),
        ".-",
        color=FLAGGED_COLOUR,
        linewidth=1.2,
        markersize=size,
        label=label,
    )
    if len(missing := positions[row_mask & np.isnan(values)]):
        transform = axes.get_xaxis_transform()
        axes.plot(
            missing, np.full(len(missing), 0.95), "x", color=FLAGGED_COLOUR, transform=transform, label="NaN or Inf"
        )


def _draw_detail(axes: Axes, data: Transitions, cause: Cause, values: np.ndarray, row: int) -> None:
    """Draw the rows around `row` in file order, across episode boundaries."""
    rows = np.arange(max(0, row - DETAIL_RADIUS), min(len(data), row + DETAIL_RADIUS + 1))
    for end_row in rows[data.episode_ends[rows]]:
        axes.axvline(end_row + 0.5, color=SUSPECT_COLOUR, linestyle=":", linewidth=0.8, label="episode end")
    _draw_suspect_rows(axes, rows, values[rows], cause.row_mask[rows], cause.is_error)
    axes.set(title=f"Around row {row}", xlabel="row")
    axes.ticklabel_format(axis="x", style="plain", useOffset=False)
