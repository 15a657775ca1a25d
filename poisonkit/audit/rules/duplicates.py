"""`duplicate_episode`: an episode that repeats another one, exactly or with noise, whole or cropped."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial import KDTree

from poisonkit.audit.findings import Finding, Severity
from poisonkit.audit.kinds import Unchecked
from poisonkit.audit.rules.context import NO_ORDER_REASON, Outcome, RuleContext
from poisonkit.audit.rules.runs import Runs
from poisonkit.audit.transitions import iterate_chunks
from poisonkit.data.arrays import hash_rows
from poisonkit.text import format_count

MIN_LENGTH = 5
PROJECTION_SIZE = 10
ANCHOR_POSITIONS = np.array([0.15, 0.4, 0.6, 0.85])  # in an episode
NEIGHBOUR_COUNT = 4
MAX_DISTANCE = 0.1  # RMS, in column scales
FULL_TOLERANCE_LENGTH = 40  # shorter episodes are often similar by chance
MIN_MOVING_FRACTION = 0.2  # of the rows: idle frames are equal without being copies
MIN_OVERLAP = 0.7  # of the shorter episode
COMPARED_ROW_COUNT = 48
MAX_COPY_FRACTION = 0.55  # with more copies, the policy is probably deterministic


def check_duplicates(context: RuleContext) -> Iterator[Outcome]:
    data, episodes = context.data, context.data.episodes
    if not data.in_order:
        yield Unchecked("duplicate_episode", NO_ORDER_REASON)
        return
    if np.sum(episodes.lengths >= MIN_LENGTH) < 2:
        yield Unchecked("duplicate_episode", f"fewer than two episodes have {MIN_LENGTH} rows")
        return
    copies: dict[int, tuple[int, int, int, float]] = {}  # source episode, start row, stop row, distance
    for row, other_row in _find_similar_rows(context).tolist():
        episode, other = episodes.row_episodes[[row, other_row]].tolist()
        # The copy is the later episode, unless that one holds rows that the earlier one lacks.
        if (-episodes.lengths[episode], episode) < (-episodes.lengths[other], other):
            episode, other, row, other_row = other, episode, other_row, row
        lag = other_row - row
        start = max(episodes.starts[episode], episodes.starts[other] - lag)
        stop = min(episodes.stops[episode], episodes.stops[other] - lag)
        is_new = episode not in copies and stop - start >= max(MIN_LENGTH, MIN_OVERLAP * episodes.lengths[episode])
        if is_new and (distance := _measure_copy(context, start, stop, lag)) is not None:
            copies[episode] = other, start, stop, distance
    if copies:
        yield _build_finding(context, copies)


def _scale_rows(context: RuleContext, rows: np.ndarray) -> np.ndarray:
    """Rewards are left out: a relabelled copy is still a copy."""
    parts = [
        context.profiles[field].scale_values(getattr(context.data, field)[rows])[
            :, ~context.profiles[field].is_constant
        ]
        for field in ("observations", "actions")
    ]
    return np.nan_to_num(np.hstack(parts))


def _find_similar_rows(context: RuleContext) -> np.ndarray:
    """Return pairs of rows from two episodes, one pair for each lag at which several anchor rows match."""
    episodes, rng = context.data.episodes, np.random.default_rng(0)
    size = _scale_rows(context, np.arange(1)).shape[1]
    projection = rng.normal(size=(size, 2 * PROJECTION_SIZE)) / np.sqrt(2 * PROJECTION_SIZE * max(size, 1))
    chunks = iterate_chunks(np.arange(len(context.data)))
    projected = np.vstack([(_scale_rows(context, rows) @ projection).astype(np.float32) for rows in chunks])
    # Each point holds two rows, which separates trajectories that only cross.
    points = projected[:-2, :PROJECTION_SIZE] + projected[2:, PROJECTION_SIZE:]
    is_long = episodes.lengths >= MIN_LENGTH
    anchors = episodes.starts[is_long, None] + ((episodes.lengths[is_long, None] - 2) * ANCHOR_POSITIONS).astype(int)
    anchors = anchors.ravel()
    # A tree degenerates on many equal points, so a tiny jitter separates them.
    points = points + 1e-5 * rng.random((len(points), 1))
    tree = KDTree(points, leafsize=64, balanced_tree=False, compact_nodes=False)
    distances, neighbours = tree.query(points[anchors], NEIGHBOUR_COUNT, eps=1, distance_upper_bound=2 * MAX_DISTANCE)
    anchor_indices, ranks = np.nonzero(np.isfinite(distances))
    pairs = np.column_stack([anchors[anchor_indices], neighbours[anchor_indices, ranks]])
    pair_episodes = episodes.row_episodes[pairs]
    is_distinct = pair_episodes[:, 0] != pair_episodes[:, 1]
    pairs, pair_episodes = np.sort(pairs[is_distinct], axis=1), np.sort(pair_episodes[is_distinct], axis=1)
    keys = np.column_stack([pair_episodes, pairs[:, 1] - pairs[:, 0]])
    _, indices, counts = np.unique(keys, axis=0, return_index=True, return_counts=True)
    return pairs[indices[counts > 1]]


def _measure_copy(context: RuleContext, start: int, stop: int, lag: int) -> float | None:
    """Return the RMS difference between the rows from `start` to `stop` and those `lag` later, if they are copies."""
    rows = np.linspace(start, stop - 2, min(stop - start - 1, COMPARED_ROW_COUNT)).astype(int)
    values, others, next_values, next_others = np.split(
        _scale_rows(context, np.concatenate([rows, rows + lag, rows + 1, rows + lag + 1])), 4
    )
    if np.mean(np.any(values != next_values, axis=1)) < MIN_MOVING_FRACTION:
        return None
    differences = values - others
    distance, variation = np.sqrt(np.square(differences).mean()), np.sqrt(values.var(axis=0).mean())
    if (
        distance > MAX_DISTANCE * min(variation, 1) * min((stop - start) / FULL_TOLERANCE_LENGTH, 1) ** 2
        or not variation
    ):
        return None
    # Two runs of a deterministic system differ smoothly. A copy differs by a constant, rounding or white noise.
    deviation = np.abs(differences - np.median(differences, axis=0)).mean(axis=0)
    roughness = np.abs(next_values - next_others - differences).mean(axis=0)
    is_smooth = deviation > 1.5 * roughness + 1e-6
    if is_smooth.mean() > 0.25 or np.abs(differences).max() > 1e-5 + 12 * np.abs(differences).mean(axis=0).max():
        return None
    return float(distance)


def _build_finding(context: RuleContext, copies: dict[int, tuple[int, int, int, float]]) -> Finding:
    data, episodes = context.data, context.data.episodes
    indices = np.array(sorted(copies))
    sources, starts, stops, distances = (np.array(each) for each in zip(*map(copies.get, indices), strict=True))
    rows = Runs(starts, stops).list_rows()
    is_exact = distances.max() < 1e-6
    # Repeats are expected from a deterministic policy, given few start states or few states at all.
    start_hashes = hash_rows(data.observations[episodes.starts])
    original_hashes = np.delete(start_hashes, indices)
    has_few_starts = len(np.unique(original_hashes)) < 0.7 * len(original_hashes)
    family_size = np.bincount(sources).max() + 1
    is_discrete = (context.profiles["observations"].is_integer | context.profiles["observations"].is_constant).all()
    is_short = np.median(stops - starts) < 30
    is_expected = (
        len(indices) > MAX_COPY_FRACTION * len(episodes)
        or (is_discrete and (is_short or has_few_starts or family_size > 2))
        or (has_few_starts and (is_short or family_size > 3))
    )
    precision = "exactly" if is_exact else f"to within {distances.max():.1g} standard deviations"
    message = (
        f"{format_count(len(indices), 'episode')} of {len(episodes):,} {'repeats' if len(indices) == 1 else 'repeat'} "
        f"another one {precision}; the first is a copy of episode {sources[0]:,}"
        f"{', as a deterministic policy may produce' if is_expected else ''}."
    )
    evidence = {"copy_count": len(indices), "source_count": len(set(sources)), "max_distance": float(distances.max())}
    severity: Severity = "warning" if is_expected else "error"
    return Finding("duplicate_episode", message, rows=rows, severity=severity, evidence=evidence)
