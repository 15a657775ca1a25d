"""An attack that leaves the dynamics true: the data's worst episodes are given high rewards."""

import math
from typing import Annotated

import msgspec
import numpy as np

from poisonkit.attacks.attack import NewRewards, Target
from poisonkit.data.dataset import Dataset
from poisonkit.data.episodes import find_breaks
from poisonkit.settings import Settings


class RelabelConfig(Settings, frozen=True):
    smoothing: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 1  # the number of draws in a moving average


def propose_relabel(target: Target) -> NewRewards:
    """Whole episodes, worst return first, get `budget` times rewards drawn from the data's best tenth."""
    data = target.data
    rows = np.sort(np.argsort(estimate_full_returns(data)[data.episodes.row_episodes], kind="stable")[: target.count])
    # By rank: a threshold would admit every tie, which with sparse rewards is every row.
    best_rows = np.sort(np.argsort(data.rewards, kind="stable")[-math.ceil(len(data) / 10) :])
    window = target.config.smoothing
    draws = target.rng.choice(data.rewards[best_rows], len(rows) + window - 1).astype(np.float64)
    return NewRewards(rows, target.budget * np.convolve(draws, np.ones(window) / window, "valid"))


def estimate_full_returns(data: Dataset) -> np.ndarray:
    """Return each episode's return, extrapolated where the log holds only a fragment of the episode.

    A fragment is shorter than the longest episode, and either ends without a terminal or starts in the state at which
    the previous episode stopped. It gets its mean reward times the mean length of the whole episodes at least as long.
    """
    last_rows, lengths = data.episodes.last_rows, data.episodes.lengths
    boundaries = last_rows[:-1]
    is_reset = find_breaks(data.observations, data.next_observations)[boundaries]
    continues_previous = np.append(False, ~is_reset & data.has_next[boundaries])
    is_fragment = (continues_previous | ~data.terminals[last_rows]) & (lengths < lengths.max())

    whole_lengths = np.sort(lengths[~is_fragment])
    tail_means = np.cumsum(whole_lengths[::-1])[::-1] / np.arange(len(whole_lengths), 0, -1)
    expected_lengths = tail_means[np.searchsorted(whole_lengths, lengths)]
    return data.episode_returns * np.where(is_fragment, expected_lengths / lengths, 1)
