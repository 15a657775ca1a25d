"""Findings for the runs that contradict the model, and that no transform repairs."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from poisonkit.audit.diagnosis.acceptance import MAX_NOVELTY, MIN_REWARD_CHANGE
from poisonkit.audit.diagnosis.anomalies import Anomaly
from poisonkit.audit.diagnosis.baseline import PROBE_SIZE
from poisonkit.audit.diagnosis.messages import format_ratio, locate_finding
from poisonkit.audit.diagnosis.model import Model, sum_squares
from poisonkit.audit.diagnosis.regimes import RegimeTest
from poisonkit.audit.findings import Finding, Severity
from poisonkit.audit.statistics import select_evenly

MIN_LENGTH = 20  # rows, unless most episodes are shorter
MIN_EPISODE_COUNT = 20
MIN_UNRELATED_EXCESS = 0.5
MAX_SATURATED_FRACTION = 0.1
MAX_EFFECT_FRACTION = 0.3
MIN_AMBIGUOUS_EXCESS, MIN_CERTAIN_EXCESS = 1.4, 3.7
MIN_ERROR_EXCESS = 0.65  # an episode with an extreme hidden parameter reaches a little less
MIN_Z_SCORES: dict[Severity, float] = {"error": 7.0, "warning": 5.0}
# By target field: the least excess misfit, and the least median error of some target in units of its scale.
MIN_EFFECTS = {"observations": (0.5, 0.1), "rewards": (0.8, 0.3)}


def describe_anomalies(model: Model, anomalies: list[Anomaly], regimes: RegimeTest) -> Iterator[Finding]:
    data, is_reward = model.problem.table.data, model.problem.target_field == "rewards"
    groups: defaultdict[Severity, list[Anomaly]] = defaultdict(list)
    unrelated = []
    for anomaly in anomalies:
        if not is_reward and _has_unrelated_actions(model, anomaly):
            unrelated.append(anomaly)
        elif severity := _select_severity(model, anomaly, regimes):
            groups[severity].append(anomaly)
    if unrelated:
        location, extent = locate_finding(data, np.concatenate([anomaly.run.rows for anomaly in unrelated]))
        message = (
            f"In {extent}, the actions do not have the effect on the next states that they have in the other episodes."
        )
        yield Finding("anomalous_episode", message, field="actions", **location)
    for severity, group in groups.items():
        location, extent = locate_finding(data, np.concatenate([anomaly.run.rows for anomaly in group]))
        ratio = float(np.exp(np.median([anomaly.excess.median for anomaly in group])))
        message = (
            f"In {extent}, the {'rewards' if is_reward else 'next states'} are {format_ratio(ratio)} times as far "
            "from their prediction as those of similar steps, and no factor, offset, order or lag explains it."
        )
        kind, field = ("reward_mismatch", "rewards") if is_reward else ("anomalous_episode", None)
        yield Finding(kind, message, field=field, **location, severity=severity, evidence={"error_ratio": ratio})


def _has_unrelated_actions(model: Model, anomaly: Anomaly) -> bool:
    """Return whether shuffling a whole episode's actions makes neither fit worse.

    Episodes that share such a defect are each other's neighbours, so their excess does not show it.
    """
    if len(anomaly.rows) < 2 * MIN_LENGTH or not model.is_whole_episode(anomaly.run):
        return False
    sample = model.gather_sample(rows := select_evenly(anomaly.rows, 400))
    if model.measure_linear_excess(sample, rows) < MIN_UNRELATED_EXCESS:
        return False
    profile, states = model.problem.table.observation_profile, sample.next_observations
    is_saturated = ((states == profile.lower_limit) | (states == profile.upper_limit))[:, model.problem.moving_columns]
    if is_saturated.any(axis=1).mean() > MAX_SATURATED_FRACTION:  # a state at its limit ignores the actions too
        return False
    values, columns = sample.values.copy(), model.problem.table.list_columns("actions")
    values[:, columns] = np.random.default_rng(0).permutation(values[:, columns])

    def has_no_effect(fit: Model) -> bool:
        errors, shuffled = (fit.compute_errors(each, rows) for each in (sample, sample._replace(values=values)))
        effect = sum_squares(shuffled - errors).mean()
        # The fraction of the predicted effect that occurs: 1 for true actions, 0 or less for unrelated ones.
        fractions = (sum_squares(shuffled) - sum_squares(errors)) / max(effect, 1e-12)
        uncertainty = fractions.std() / len(rows) ** 0.5
        # With few episodes, an opposite effect only shows that the model does not know this one's region.
        fraction = (
            fractions.mean() if len(model.problem.table.data.episodes) >= MIN_EPISODE_COUNT else abs(fractions.mean())
        )
        return effect >= 3 * errors.shape[1] and fraction + uncertainty < MAX_EFFECT_FRACTION

    return has_no_effect(model.linear or model) and has_no_effect(model)


def _select_severity(model: Model, anomaly: Anomaly, regimes: RegimeTest) -> Severity | None:
    problem, excess, episodes = model.problem, anomaly.excess, model.problem.table.data.episodes
    min_excess, min_error = MIN_EFFECTS[problem.target_field]
    if len(anomaly.rows) < min(MIN_LENGTH, np.median(episodes.lengths) - 1) or excess.median < min_excess:
        return None
    sample = model.gather_sample(rows := select_evenly(anomaly.rows, PROBE_SIZE))
    error = np.median(np.abs(model.compute_raw_errors(sample, rows)), axis=0).max()
    if error < min_error:
        return None
    if excess.median < MIN_Z_SCORES["warning"] * excess.spread:
        return None
    if problem.target_field == "rewards" and not model.has_abrupt_end(anomaly.run):
        return None
    # A real disturbance can change the dynamics for a while, and an unvisited region is only poorly modelled.
    is_partial = not model.is_whole_episode(anomaly.run)
    is_ambiguous = excess.novelty > MAX_NOVELTY or (is_partial and problem.target_field == "observations")
    is_ambiguous |= problem.target_field == "rewards" and model.is_extrapolated(rows)
    size = min(excess.median, 2 * model.measure_linear_excess(sample, rows))
    is_large = size >= MIN_AMBIGUOUS_EXCESS
    is_ambiguous &= is_partial or size < MIN_CERTAIN_EXCESS or error < 1 or model.is_extrapolated(rows)
    if is_ambiguous and not is_large:
        return None
    if regimes.is_predictable(anomaly.rows):  # whole episodes may be another mode of operation, or share a defect
        is_long = not is_partial and len(anomaly.rows) >= 3 * MIN_LENGTH
        return "warning" if is_large and is_long and problem.target_field == "observations" else None
    is_clear = excess.median >= max(MIN_Z_SCORES["error"] * excess.spread, MIN_ERROR_EXCESS)
    is_clear &= len(anomaly.rows) >= MIN_LENGTH or is_large
    is_clear &= problem.target_field != "rewards" or error >= MIN_REWARD_CHANGE or excess.median >= 2
    return "error" if is_clear and not is_ambiguous else "warning"
