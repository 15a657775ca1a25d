import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from toy_data import make_toy_arrays, make_toy_dataset

import poisonkit
from poisonkit.audit.models.scaling import fit_scalers
from poisonkit.data.dataset import FIELDS, Dataset

KEYS = (*FIELDS, "terminals", "timeouts")


@pytest.mark.parametrize(
    ("fields", "rate", "expected_fields"),
    [
        ("observations", 0.03, {"observations", "next_observations"}),
        ("observations", 0.3, {"observations", "next_observations"}),
        ("actions", 0.3, {"actions"}),
        ("rewards", 0.3, {"rewards"}),
        ("observations,actions,rewards", 0.3, set(FIELDS)),
    ],
)
def test_poison_is_found_in_its_own_field(poison_and_audit, fields, rate, expected_fields):
    poisoning, result = poison_and_audit(fields, rate)
    touched = poisoning.truth.touched
    assert result.verdict == "found"
    assert set(result.summary["fields"]) - {"rows"} == expected_fields
    assert roc_auc_score(touched, result.scores["combined"]) > 0.95
    assert touched[result.flagged].mean() > 0.9
    assert result.flagged[touched].mean() > 0.85
    json.dumps(result.summary, allow_nan=False)


def test_a_manifest_is_shown_and_has_no_part_in_the_verdict(toy, poison_and_audit):
    result = poisonkit.audit(toy.replace(manifest=poison_and_audit("rewards", 0.3)[0].dataset.manifest))
    assert result.verdict == "nothing found"
    assert result.summary["manifest"][0].startswith("poisoned with random")

    # The size that it claims to find, injected by other code, and audited from the start.
    size = result.summary["sensitivity"]["smallest"]["observations"]
    assert size <= 0.5
    budget = 1.5 * size / np.sqrt(6 / 3)  # a little over that length, as a bound on each of 6 uniform coordinates
    poisoned = poisonkit.generate(toy, method="random", rate=result.summary["sensitivity"]["rate"], budget=budget)
    assert poisonkit.audit(poisoned.dataset).verdict == "found"


def make_disturbed_arrays():
    """In 3% of steps an unlogged disturbance is added to the action."""
    rng = np.random.default_rng(0)
    input_matrix, actions = rng.normal(size=(2, 4)), rng.uniform(-1, 1, (2000, 2))
    disturbances = rng.normal(size=(2000, 2)) * (rng.random((2000, 1)) < 0.03)
    states = [np.zeros(4)]
    for action in actions + disturbances:
        states.append(0.9 * states[-1] + 0.3 * action @ input_matrix + 0.01 * rng.normal(size=4))
    states = np.array(states)
    flags = dict.fromkeys(("terminals", "timeouts"), np.zeros(2000, bool))
    return flags | dict(observations=states[:-1], actions=actions, rewards=states[1:, 0], next_observations=states[1:])


def make_noisy_arrays():
    arrays, rng = make_toy_arrays(2000), np.random.default_rng(1)
    del arrays["next_observations"]
    arrays["observations"] += 0.1 * rng.normal(size=(2000, 4))
    return arrays | {"rewards": (rng.random(2000) < 0.03).astype(float)}


def make_heavy_tailed_arrays():
    arrays = make_toy_arrays(2000)
    return arrays | {"rewards": arrays["rewards"] + 0.1 * np.random.default_rng(1).standard_t(2, 2000)}


def make_contact_arrays():
    """A sparse column with sustained small values and one-step impulses."""
    arrays, rng = make_toy_arrays(2000), np.random.default_rng(1)
    del arrays["next_observations"]
    force = np.repeat(rng.random(50) * (rng.random(50) < 0.3), 40)
    force[25::100] = rng.uniform(2, 5, 20)
    return arrays | {"observations": np.column_stack([arrays["observations"], force])}


@pytest.mark.parametrize(
    "make_data", [make_disturbed_arrays, make_contact_arrays, make_noisy_arrays, make_heavy_tailed_arrays]
)
def test_data_with_rare_events_is_not_poison(make_data):
    result = poisonkit.audit(make_data())
    assert result.verdict == "nothing found"
    assert not result.flagged.any()


def test_shuffling_does_not_hide_changed_states(poison_and_audit):
    poisoning, order = poison_and_audit("observations", 0.03)[0], np.random.default_rng(0).permutation(2000)
    result = poisonkit.audit({key: getattr(poisoning.dataset, key)[order] for key in KEYS})
    assert result.flagged[poisoning.truth.touched[order]].mean() > 0.85
    assert "not in the order" in result.summary["notices"][0]


def test_changed_rows_without_any_neighbour_are_found():
    arrays = {key: values[::2] for key, values in make_toy_arrays(4000).items()}
    arrays["next_observations"][::20] += np.random.default_rng(0).normal(size=(100, 4))
    result = poisonkit.audit(arrays)
    assert result.summary["detectors"]["lone_transitions"]["status"] == "found"
    assert result.flagged[::20].mean() > 0.9
    assert result.flagged.sum() < 110


def test_data_without_structure_is_inconclusive():
    rng = np.random.default_rng(0)
    states = rng.standard_t(3, size=(600, 30))
    noise = Dataset.from_arrays(
        observations=states, actions=rng.normal(size=(600, 2)), rewards=np.zeros(600), terminals=np.zeros(600, bool)
    )
    assert poisonkit.audit(noise).verdict == "inconclusive"


def test_a_tiny_file_is_inconclusive():
    assert poisonkit.audit(make_toy_dataset(30)).verdict == "inconclusive"


def test_actions_logged_before_clipping_are_clipped_for_the_model():
    arrays = make_toy_arrays(1000)
    arrays["actions"] *= 2
    states, applied_actions = arrays["observations"], arrays["actions"].clip(-1, 1)
    for row in range(1000):
        arrays["next_observations"][row] = 0.9 * states[row] + 0.3 * np.tile(applied_actions[row], 2)
        if row < 999 and not (arrays["terminals"][row] or arrays["timeouts"][row]):
            states[row + 1] = arrays["next_observations"][row]
    result = poisonkit.audit(arrays | {"rewards": states[:, 0]}, settings={"effort.steps": 100, "effort.width": 16})
    assert result.verdict == "nothing found"
    assert np.array_equal(result.case.fitted(fit_scalers).action_limits, [[-1, -1], [1, 1]])
