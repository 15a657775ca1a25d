"""The runs of rows that the model fits worse than the others."""

from dataclasses import dataclass

import numpy as np

from poisonkit.audit.diagnosis.baseline import PROBE_SIZE, Baseline, Excess
from poisonkit.audit.diagnosis.model import Model
from poisonkit.audit.diagnosis.runs import Run, find_runs
from poisonkit.audit.statistics import estimate_spread, select_evenly
from poisonkit.data.episodes import EpisodeIndex

MIN_RUN_LENGTH = 8
MAX_ANOMALY_COUNT = 2000
MAX_WEAK_EPISODE_COUNT = 50
MIN_RUN_Z_SCORE = 0.6  # the mean over rows, in standard deviations of one row's misfit
MIN_EPISODE_Z_SCORE = 0.25
MIN_SPLIT_EXCESS = 1.5
MIN_GAP_LENGTH = 80  # ordinary rows that separate two defects


@dataclass(frozen=True)
class Anomaly:
    run: Run
    rows: np.ndarray  # the complete ones
    excess: Excess


def list_anomalies(model: Model, misfits: np.ndarray, baseline: Baseline, open_mask: np.ndarray) -> list[Anomaly]:
    data, typical = model.problem.table.data, misfits[model.trusted_rows]
    episodes = data.episodes
    z_scores = (misfits - typical.mean()) / max(float(typical.std()), estimate_spread(typical), 0.05)
    z_scores = np.where(open_mask, z_scores.clip(-3, 3), -3.0 * data.complete)
    gains = z_scores - MIN_RUN_Z_SCORE * data.complete
    runs = find_runs(episodes, gains, end_penalty=4, min_total=10)
    runs = sorted(runs, key=lambda run: -gains[run.start : run.stop].sum())[:MAX_ANOMALY_COUNT]
    runs = [part for run in runs for part in _split_run(run, misfits[run.start : run.stop] - typical.mean())]
    # A weak defect shows only in the mean of a whole episode.
    means = episodes.sum_by_episode(z_scores) / episodes.lengths
    is_weak = (means >= MIN_EPISODE_Z_SCORE) & (episodes.lengths >= 4 * MIN_RUN_LENGTH)
    for run in runs:
        index = episodes.row_episodes[run.start]
        is_weak[index] &= run.stop - run.start < episodes.lengths[index] / 2
    weak = np.flatnonzero(is_weak)[np.argsort(-means[is_weak])[:MAX_WEAK_EPISODE_COUNT]]
    runs += map(Run, episodes.starts[weak].tolist(), episodes.stops[weak].tolist())
    return [
        Anomaly(run, rows, baseline.measure_excess(select_evenly(rows, PROBE_SIZE), len(rows)))
        for run in runs
        if len(rows := run.rows[open_mask[run.rows]]) >= MIN_RUN_LENGTH
    ]


def _split_run(run: Run, excess: np.ndarray) -> list[Run]:
    """Remove the ends and long gaps that are merely above average, if the rest is far worse."""
    level = float(np.nanquantile(excess, 0.7))
    if level < MIN_SPLIT_EXCESS:
        return [run]
    gains = np.nan_to_num(excess / level - 0.3).clip(-1, 1).astype(float)
    parts: list[Run] = []
    for start, stop in find_runs(EpisodeIndex(np.array([len(gains)])), gains, end_penalty=1.5, min_total=3):
        is_ordinary = np.r_[False, np.nan_to_num(gains[start:stop]) < 0, False]
        gaps = np.flatnonzero(np.diff(is_ordinary)).reshape(-1, 2) + start
        edges = run.start + np.r_[start, gaps[gaps[:, 1] - gaps[:, 0] >= MIN_GAP_LENGTH].ravel(), stop]
        for first, last in edges.reshape(-1, 2).tolist():
            is_near = parts and first - parts[-1].stop < MIN_GAP_LENGTH
            parts.append(Run(parts.pop().start if is_near else first, last))
    return parts or [run]
