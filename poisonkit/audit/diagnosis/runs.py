"""Finds the runs of adjacent rows, within episodes, whose summed gain is largest."""

from typing import NamedTuple

import numpy as np

from poisonkit.data.episodes import EpisodeIndex


class Run(NamedTuple):
    start: int
    stop: int

    @property
    def rows(self) -> np.ndarray:
        return np.arange(self.start, self.stop)


def find_runs(
    episodes: EpisodeIndex,
    gains: np.ndarray,
    end_penalty: float,
    min_total: float,
    edge_gains: tuple[np.ndarray, np.ndarray] | None = None,
) -> list[Run]:
    """Return disjoint runs whose total is `min_total` or more. An end inside an episode costs `end_penalty`.

    `edge_gains` has each row's gain as the row before a run, and as the last row of one.
    """
    before, last = edge_gains or (np.zeros_like(gains), gains)
    cumulative = np.cumsum(gains) - gains
    entries, exits = np.roll(before, 1) - end_penalty - cumulative, last - end_penalty + cumulative
    entries[episodes.starts] = -cumulative[episodes.starts]
    exits[episodes.last_rows] = (cumulative + gains)[episodes.last_rows]
    is_candidate = episodes.sum_by_episode(gains.clip(0)) >= min_total
    pending = list(zip(episodes.starts[is_candidate].tolist(), episodes.stops[is_candidate].tolist(), strict=True))
    runs = []
    while pending:
        start, stop = pending.pop()
        totals = np.maximum.accumulate(entries[start:stop]) + exits[start:stop]
        if len(totals) and totals.max() >= min_total:
            run_stop = start + int(totals.argmax()) + 1
            runs.append(run := Run(start + int(entries[start:run_stop].argmax()), run_stop))
            pending += [(start, run.start), (run.stop, stop)]
    return sorted(runs)
