"""Puts shuffled rows back into the order of their trajectories."""

import dataclasses

import numpy as np

from poisonkit.audit.transitions import Transitions
from poisonkit.data.episodes import NO_ROW, RowLinks

MIN_LINKED_FRACTION = 0.3


def restore_order(data: Transitions) -> tuple[Transitions, np.ndarray]:
    """Return the rows chained by their shared states, and their indices in `data`. Too few links change nothing."""
    order = np.arange(len(data))
    if data.in_order:
        return data, order
    # Terminals are linked too, so that a false one is followed by its continuation.
    states, no_terminals = (data.observations, data.next_observations), np.zeros(len(data), bool)
    following = RowLinks.from_arrays(*states, no_terminals, data.episode_ends, data.has_next).following
    if np.mean(following != NO_ROW) < MIN_LINKED_FRACTION:
        return data, order
    has_predecessor = np.isin(order, following)
    order = np.array(_list_chained_rows(following.tolist(), np.argsort(has_predecessor, kind="stable").tolist()))
    ordered = data.select_rows(order)
    is_flagged = data.terminals | (data.episode_ends & (np.arange(len(data)) < len(data) - 1))
    end_mask = is_flagged[order] | (following[order] != np.append(order[1:], -2))
    links = np.where(end_mask, NO_ROW, np.arange(1, len(data) + 1))
    return dataclasses.replace(ordered, episode_ends=end_mask, following=links, in_order=True), order


def _list_chained_rows(following: list[int], start_rows: list[int]) -> list[int]:
    order, is_visited = [], [False] * len(following)
    for row in start_rows:
        while row != NO_ROW and not is_visited[row]:
            is_visited[row] = True
            order.append(row)
            row = following[row]
    return order
