"""Gross changes that are too few for a sign test or that leave the actions likely, and ordinary events like them."""

import numpy as np
import pytest
from rule_cases import create_case, list_findings, set_states, simulate_carts

import poisonkit
from benchmarks.systems.cases import simulate_system
from poisonkit.audit.detector import Case
from poisonkit.audit.detectors.consistency import detect_actions
from poisonkit.audit.repairs import Drop, Impute
from poisonkit.audit.searches.base import SearchResult
from poisonkit.audit.transitions import mask_rows


def list_flagged_rows(arrays, suite):
    return np.flatnonzero(poisonkit.audit(arrays, suite=suite).flagged).tolist()


def test_three_changed_states_are_found(suite):
    arrays, rows = simulate_carts(), np.array([130, 850, 1440])
    set_states(arrays, rows, [2, 3], arrays["observations"][rows, 2:] + 0.3)
    assert list_flagged_rows(arrays, suite) == [129, 130, 849, 850, 1439, 1440]


def test_five_changed_actions_are_found(suite):
    arrays, rows = simulate_carts(), [130, 420, 850, 1111, 1440]
    arrays["actions"][rows] -= np.sign(arrays["actions"][rows])
    assert list_flagged_rows(arrays, suite) == rows


def test_episode_with_mostly_flagged_actions_is_dropped_and_not_imputed(monkeypatch):
    case, flagged_mask = create_case(simulate_carts()), mask_rows(np.r_[305:375, 820, 1500], 2000)
    search = SearchResult(None, None, np.zeros(2000), flagged_mask, "")
    monkeypatch.setattr(Case, "get_result", lambda *_: search)
    isolated, replaced = detect_actions(case).findings
    assert (isolated.rows.tolist(), isolated.repair) == ([820, 1500], Impute())
    assert (replaced.kind, replaced.episodes.tolist(), replaced.repair) == ("anomalous_episode", [3], Drop())


def simulate_pushed_carts(compute_pushes, seed=0, episode_count=30, length=100):
    """Independent random actions. In 2% of the rows, the carts also get `compute_pushes(states, rng)`."""
    rng = np.random.default_rng(seed)
    actions, is_pushed = rng.normal(0, 0.3, (length, episode_count, 2)), rng.random((length, episode_count, 1)) < 0.02
    states = [rng.normal(size=(episode_count, 4))]
    for action, mask in zip(actions, is_pushed, strict=True):
        force = action + mask * compute_pushes(states[-1], rng) + 0.005 * rng.normal(size=action.shape)
        velocities = 0.9 * states[-1][:, 2:] + force
        states.append(np.hstack([0.95 * states[-1][:, :2] + 0.1 * velocities, velocities]))
    states = np.stack(states, axis=1)
    arrays = {
        "observations": np.concatenate(states[:, :-1]),
        "next_observations": np.concatenate(states[:, 1:]),
        "actions": np.concatenate(actions.swapaxes(0, 1)),
        "terminals": np.zeros(episode_count * length, bool),
        "timeouts": np.tile(np.arange(length) == length - 1, episode_count),
    }
    return arrays, is_pushed[..., 0].T.ravel()


def test_action_changes_that_follow_the_state_are_found(suite):
    arrays, is_changed = simulate_pushed_carts(lambda states, _: 0.1 * np.sign(states[:, :2]))
    flagged = poisonkit.audit(arrays, suite=suite).flagged
    assert flagged[is_changed].mean() > 0.8
    assert not flagged[~is_changed].any()


@pytest.mark.parametrize(
    "compute_pushes",
    [lambda states, rng: 0.1 * rng.choice([-1, 1], (len(states), 2)), lambda states, _: -1.5 * np.sign(states[:, :2])],
    ids=["random force", "collision"],
)
def test_external_forces_are_not_flagged(suite, compute_pushes):
    assert list_flagged_rows(simulate_pushed_carts(compute_pushes)[0], suite) == []


@pytest.mark.parametrize(
    ("system", "seed"),
    [
        ("acrobot", 211),
        ("building", 221),
        ("car", 404),
        ("arm", 404),
        ("reactor", 403),
        ("insulin", 404),
        ("aeration", 501),
    ],
)
def test_rules_accept_fast_swings_hidden_states_and_rest(system, seed):
    data = simulate_system(system, seed)
    keys = *data.schema.fields, "terminals", "timeouts"
    assert list_findings({key: getattr(data, key) for key in keys}) == []
