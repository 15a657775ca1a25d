"""General outlier scores. They measure rarity, and the rows that an attacker selects are often rare already."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import msgspec
import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import NearestNeighbors

from poisonkit.audit.detector import MIN_ROW_COUNT, Case, Detection
from poisonkit.audit.kinds import declare_kinds
from poisonkit.audit.models.features import fit_features
from poisonkit.audit.models.linear import LINEAR_SAMPLE_SIZE, fit_robust_linear
from poisonkit.audit.models.scaling import STATE_ACTION_FIELDS, STATE_ACTION_REWARD_FIELDS
from poisonkit.audit.steps import depends_on
from poisonkit.audit.thresholds.outlier_test import flag_scattered_outliers
from poisonkit.data.dataset import FIELDS
from poisonkit.registry import declare_config
from poisonkit.settings import Count, Settings

NEIGHBOUR_COUNT = 5
NEIGHBOUR_SAMPLE_SIZE = 10_000

Scorer = Callable[[np.ndarray], np.ndarray]  # from standardised values to one score for each row


class IsolationForestConfig(Settings, frozen=True):
    trees: Count = 50


class NeighboursConfig(Settings, frozen=True):
    k: Annotated[int, msgspec.Meta(ge=1, lt=MIN_ROW_COUNT)] = NEIGHBOUR_COUNT


@depends_on(fit_features)
def fit_z_score(case: Case) -> Scorer:
    examples = _sample_examples(case, STATE_ACTION_REWARD_FIELDS)
    median = np.median(examples, axis=0)
    deviation = 1.4826 * np.median(np.abs(examples - median), axis=0)
    scale = np.where(deviation > 0.01, deviation, 1)  # the median deviation of a mostly constant column is 0
    return lambda values: np.abs((values - median) / scale).max(axis=1)


@depends_on(fit_z_score)
@declare_kinds("perturbation")
def detect_z_score(case: Case) -> Detection:
    """The largest distance of a state, action or reward column from its median, in robust standard deviations."""
    return _score_fields(case, case.fitted(fit_z_score), STATE_ACTION_REWARD_FIELDS, "has an outlying value")


@depends_on(fit_features)
def fit_mahalanobis(case: Case) -> Scorer:
    return _fit_robust_distance(_sample_examples(case, STATE_ACTION_FIELDS))


@depends_on(fit_mahalanobis)
@declare_kinds("perturbation")
def detect_mahalanobis(case: Case) -> Detection:
    return _score_fields(case, case.fitted(fit_mahalanobis), STATE_ACTION_FIELDS, "has an outlying state and action")


@depends_on(fit_features)
def fit_transition_mahalanobis(case: Case) -> Scorer:
    return _fit_robust_distance(_sample_examples(case, FIELDS))


@depends_on(fit_transition_mahalanobis)
@declare_kinds("perturbation")
def detect_transition_mahalanobis(case: Case) -> Detection:
    reason = "violates the linear relations within a transition"
    return _score_fields(case, case.fitted(fit_transition_mahalanobis), FIELDS, reason)


@depends_on(fit_features)
@declare_config(IsolationForestConfig)
def fit_isolation_forest(case: Case) -> Scorer:
    forest = IsolationForest(n_estimators=case.config.trees, random_state=case.seed)
    forest.fit(_sample_examples(case, STATE_ACTION_FIELDS))
    return lambda values: -1 / np.log2(-forest.score_samples(values))  # the inverse of the mean depth


@depends_on(fit_isolation_forest)
@declare_config(IsolationForestConfig)
@declare_kinds("perturbation")
def detect_isolation_forest(case: Case) -> Detection:
    """Liu, Ting and Zhou (2008)."""
    return _score_fields(case, case.fitted(fit_isolation_forest), STATE_ACTION_FIELDS, "has a low isolation depth")


@depends_on(fit_features)
@declare_config(NeighboursConfig)
def fit_neighbours(case: Case) -> Scorer:
    examples = _sample_examples(case, STATE_ACTION_FIELDS, NEIGHBOUR_SAMPLE_SIZE)
    return partial(compute_neighbour_distances, examples, k=case.config.k)


@depends_on(fit_neighbours)
@declare_config(NeighboursConfig)
@declare_kinds("perturbation")
def detect_neighbours(case: Case) -> Detection:
    return _score_fields(case, case.fitted(fit_neighbours), STATE_ACTION_FIELDS, "has no near neighbour")


def compute_neighbour_distances(examples: np.ndarray, values: np.ndarray, k: int = NEIGHBOUR_COUNT) -> np.ndarray:
    """Return the distance from each row of `values` to its `k`-th nearest row of `examples`, other than itself."""
    distances = NearestNeighbors(n_neighbors=k + 1, algorithm="brute").fit(examples).kneighbors(values)[0]
    return np.where(distances[:, 0] < 1e-3, distances[:, -1], distances[:, -2])


def _sample_examples(case: Case, fields: tuple[str, ...], max_count: int = LINEAR_SAMPLE_SIZE) -> np.ndarray:
    return _build_table(case, case.sample_rows("statistics", case.data.complete, max_count), fields)


def _build_table(case: Case, rows: np.ndarray, fields: tuple[str, ...]) -> np.ndarray:
    """The z-score is linear in the columns and sees them all. The other scores see the encoded columns."""
    features = case.fitted(fit_features)
    build = features.scalers.scale_fields if fields == STATE_ACTION_REWARD_FIELDS else features.build_table
    return build(case.data, rows, *fields)


def _fit_robust_distance(examples: np.ndarray) -> Scorer:
    fit = fit_robust_linear(examples[:, :0], examples)
    return lambda values: np.sqrt(fit.compute_squared_distances(values[:, :0], values))


def _score_fields(case: Case, scorer: Scorer, fields: tuple[str, ...], reason: str) -> Detection:
    data = case.data
    row_mask = data.complete if "next_observations" in fields else data.finite
    scores = data.scored(lambda rows: scorer(_build_table(case, rows, fields)), row_mask)
    return flag_scattered_outliers(case, scores, reason)
