"""What every registered detector must do."""

import numpy as np
import pytest
from audit_cases import load_transitions, make_case, run_builtin
from toy_data import make_toy_arrays

from poisonkit.audit.detector import ModelConfig, NotApplicable
from poisonkit.audit.models.critic import fit_critic
from poisonkit.audit.registry import DETECTORS

SMALL_MODELS = ModelConfig(steps=150, width=32)
TESTED_ELSEWHERE = ("replay", "lone_transitions")  # they need a simulator, and shuffled rows
RULE_DETECTORS = ("ranges", "stuck_values", "copied_columns", "duplicate_episodes", "end_flags", "jumps")
OUTLIER_ROWS = np.arange(105, 1000, 100)


def make_constant_column_arrays(rows, seed):
    arrays = make_toy_arrays(rows, seed=seed)
    for field in ("observations", "next_observations"):
        arrays[field] = np.column_stack([arrays[field], np.full(rows, 7, np.float32)])
    return arrays


@pytest.fixture(scope="module")
def identical_cases():
    """Two cases of one clean dataset, which has a constant dimension and a row with a NaN."""
    arrays = make_constant_column_arrays(1000, seed=0)
    arrays["actions"][17] = np.nan
    reference = load_transitions(make_constant_column_arrays(2000, seed=1))
    return [make_case(arrays, effort=SMALL_MODELS, reference=reference) for _ in range(2)]


@pytest.fixture(scope="module")
def outlier_case():
    arrays = make_toy_arrays(1000, terminal_rate=0)
    arrays["observations"][OUTLIER_ROWS] += 15
    arrays["next_observations"][OUTLIER_ROWS - 1] += 15
    return make_case(arrays, effort=SMALL_MODELS)


@pytest.mark.parametrize("name", [name for name in DETECTORS if name not in TESTED_ELSEWHERE])
def test_clean_data_is_scored_deterministically_and_not_flagged(name, identical_cases):
    first, second = (run_builtin(name, case) for case in identical_cases)
    assert first.scores.shape == (1000,)
    assert np.isfinite(np.delete(first.scores, 17)).all()
    np.testing.assert_array_equal(first.scores, second.scores)
    assert np.flatnonzero(first.flagged).tolist() == ([17] if name == "non_finite" else [])


@pytest.mark.parametrize("name", [name for name in DETECTORS if name not in RULE_DETECTORS])
def test_three_rows_get_exact_checks_and_a_skip_reason_from_the_other_detectors(name):
    case = make_case(
        make_toy_arrays(3, terminal_rate=0), reference=load_transitions(make_toy_arrays(3, terminal_rate=0))
    )
    if name in ("non_finite", "broken_links", "action_bounds", "duplicates"):
        assert run_builtin(name, case).scores.tolist() == [0, 0, 0]
        return
    expected = {
        "states": "it needs 200 rows that share a state with another, and there are 2",
        "lone_transitions": "the rows are in order, so each state is checked against its neighbours",
        "replay": "no env was given",
    }.get(name, "it needs 200 usable rows.*, and there are 3")
    with pytest.raises(NotApplicable, match=f"^{expected}$"):
        run_builtin(name, case)


@pytest.mark.parametrize(
    "name",
    [
        "states",
        "dynamics_residual",
        "z_score",
        "mahalanobis",
        "transition_mahalanobis",
        "isolation_forest",
        "neighbours",
        "spectre",
    ],
)
def test_outlying_states_rank_high(name, outlier_case):
    scores = run_builtin(name, outlier_case).scores
    assert scores[OUTLIER_ROWS].min() > np.quantile(scores, 0.9)


def test_the_spectral_signature_is_the_projection_on_the_top_singular_vector(outlier_case):
    features = outlier_case.fitted(fit_critic).compute_activations(outlier_case.data, np.arange(1000)).astype(float)
    features -= features.mean(axis=0)
    expected = np.abs(features @ np.linalg.svd(features, full_matrices=False).Vh[0])
    np.testing.assert_allclose(
        run_builtin("spectral_signature", outlier_case).scores, expected, atol=1e-3 * expected.max()
    )


@pytest.mark.parametrize(("name", "field"), [("td_residual", "rewards"), ("action_likelihood", "actions")])
def test_an_outlying_value_ranks_high_with_the_detector_of_its_field(name, field):
    arrays = make_toy_arrays(1000)
    arrays[field][OUTLIER_ROWS] += 20
    scores = run_builtin(name, make_case(arrays, effort=SMALL_MODELS)).scores
    assert scores[OUTLIER_ROWS].min() > np.quantile(scores, 0.95)


def test_activation_clustering_points_to_the_smaller_group():
    arrays = make_toy_arrays(1000)
    arrays["observations"][:100] += 30
    arrays["actions"][:100] += 30
    scores = run_builtin("activation_clustering", make_case(arrays, effort=SMALL_MODELS)).scores
    assert scores[:100].min() > max(1, scores[100:].max())
