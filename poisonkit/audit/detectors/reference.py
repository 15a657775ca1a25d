"""Comparisons with a trusted reference dataset."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from poisonkit.audit.detector import Case, Detection, NotApplicable, NotNeeded
from poisonkit.audit.detectors.outliers import NEIGHBOUR_SAMPLE_SIZE, compute_neighbour_distances
from poisonkit.audit.kinds import declare_kinds
from poisonkit.audit.models.base import TransitionModel
from poisonkit.audit.models.features import fit_features
from poisonkit.audit.models.scaling import STATE_ACTION_FIELDS, STATE_ACTION_REWARD_FIELDS, FieldScalers, fit_scalers
from poisonkit.audit.models.transition import fit_dynamics, fit_rewards
from poisonkit.audit.steps import depends_on
from poisonkit.audit.transitions import iterate_chunks, mask_rows
from poisonkit.registry import declare_config
from poisonkit.settings import Count, Fraction, Positive, Settings

MAX_EPISODE_COUNT = 500
MIN_EPISODE_COUNT = 5
HELD_OUT_SAMPLE_SIZE = 20_000
MIN_FLAGGED_FRACTION = 0.003
MIN_FLAGGED_COUNT = 10


class ReferenceShiftConfig(Settings, frozen=True):
    permutations: Count = 2000
    significance: Fraction = 0.01


class ReferenceModelConfig(Settings, frozen=True):
    threshold_factor: Positive = 3.0  # times the 99.9% quantile of the reference's held-out residual norms


@dataclass(frozen=True)
class ReferenceModels:
    scalers: FieldScalers
    models: Sequence[tuple[TransitionModel, float]]  # each with its threshold on the residual norm
    examples: np.ndarray  # standardised states and actions of the reference
    max_distance: float  # from `examples`, within which the models apply


@depends_on()
def create_reference_case(case: Case) -> Case:
    """Return a Case whose `data` is the reference, with its scalers fitted."""
    if case.reference is None:
        raise NotNeeded("no reference was given")
    reference_case = dataclasses.replace(case, data=case.reference)
    reference_case.run_steps([fit_features])
    return reference_case


@depends_on(create_reference_case)
@declare_config(ReferenceShiftConfig)
def detect_reference_shift(case: Case) -> Detection:
    """A permutation test on each episode's column means and standard deviations, since rows are not independent.

    A shift is only a notice: another policy also causes one. A row's score is its largest z-score under the reference.
    """
    data, reference_case = case.data, case.fitted(create_reference_case)
    scalers = reference_case.fitted(fit_scalers)
    moments, reference_moments = (_compute_episode_moments(source, scalers) for source in (case, reference_case))
    if min(len(moments), len(reference_moments)) < MIN_EPISODE_COUNT:
        raise NotApplicable(f"it needs {MIN_EPISODE_COUNT} episodes in both the data and the reference")
    pooled = np.concatenate([moments, reference_moments])
    pooled = (pooled - pooled.mean(axis=0)) / (pooled.std(axis=0) + 1e-6)
    labels = np.tile(np.arange(len(pooled)) < len(moments), (case.config.permutations + 1, 1))
    labels[1:] = case.create_rng("permutations").permuted(labels[1:], axis=1)
    statistics = np.abs(labels @ pooled)
    p_value = np.mean(statistics.max(axis=1) >= statistics[0].max())
    columns = [name for field in STATE_ACTION_REWARD_FIELDS for name in data.schema.get_column_names(field)]
    names = [f"the {moment} of {column}" for moment in ("mean", "standard deviation") for column in columns]
    remark = f"Episodes differ most from the reference's in {names[statistics[0].argmax()]} (p = {p_value:.2g})."
    scores = data.scored(
        lambda rows: np.abs(scalers.scale_fields(data, rows, *STATE_ACTION_REWARD_FIELDS)).max(axis=1), data.finite
    )
    notices = (f"{remark} Another policy would differ too.",) if p_value < case.config.significance else ()
    return Detection(scores, remark=remark, notices=notices)


@depends_on(create_reference_case)
@declare_config(ReferenceModelConfig)
def fit_reference_models(case: Case) -> ReferenceModels:
    reference_case = case.fitted(create_reference_case)
    data, scalers = reference_case.data, reference_case.fitted(fit_scalers)
    is_held_out = data.source_rows // 100 % 5 == 0
    test_rows = reference_case.sample_rows("held out", data.complete & is_held_out, HELD_OUT_SAMPLE_SIZE)
    models = []
    for fit in (fit_dynamics, fit_rewards):
        model = fit(reference_case, data.complete & ~is_held_out)
        norms = model.compute_residuals(data, mask_rows(test_rows, len(data))).norms
        models.append((model, case.config.threshold_factor * max(2, float(np.nanquantile(norms, 0.999)))))
    example_rows = reference_case.sample_rows("examples", ~is_held_out, NEIGHBOUR_SAMPLE_SIZE)
    examples = scalers.scale_fields(data, example_rows, *STATE_ACTION_FIELDS)
    distances = compute_neighbour_distances(examples, scalers.scale_fields(data, test_rows, *STATE_ACTION_FIELDS))
    return ReferenceModels(scalers, models, examples, float(np.quantile(distances, 0.95)))


@depends_on(fit_reference_models)
@declare_config(ReferenceModelConfig)
@declare_kinds("perturbation")
def detect_reference_model(case: Case) -> Detection:
    """Dynamics and rewards fitted on the reference. They flag only rows whose state and action are in its support."""
    data, reference = case.data, case.fitted(fit_reference_models)
    scores = np.fmax(*(model.compute_residuals(data).norms / threshold for model, threshold in reference.models))
    outlier_mask = scores > 1
    for rows in iterate_chunks(np.flatnonzero(outlier_mask)):
        values = reference.scalers.scale_fields(data, rows, *STATE_ACTION_FIELDS)
        outlier_mask[rows] = compute_neighbour_distances(reference.examples, values) <= reference.max_distance
    remark = f"{outlier_mask.sum():,} rows within the reference's support contradict its dynamics or rewards."
    is_significant = outlier_mask.sum() >= max(MIN_FLAGGED_COUNT, MIN_FLAGGED_FRACTION * len(data))
    return Detection(scores, {"rows": outlier_mask & is_significant}, "contradicts the reference", remark)


def _compute_episode_moments(case: Case, scalers: FieldScalers) -> np.ndarray:
    """Return the column means and standard deviations of each episode in a sample."""
    data, moments = case.data, []
    bounds = np.column_stack([data.episodes.starts, data.episodes.stops])
    for start, stop in case.create_rng("episodes").permutation(bounds)[:MAX_EPISODE_COUNT]:
        if len(rows := start + np.flatnonzero(data.finite[start:stop])):
            values = scalers.scale_fields(data, rows[:: 1 + len(rows) // 10_000], *STATE_ACTION_REWARD_FIELDS)
            moments.append(np.append(values.mean(axis=0), values.std(axis=0)))
    return np.array(moments, float)
