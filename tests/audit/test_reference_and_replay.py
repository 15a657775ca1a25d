"""What a trusted reference and a simulator add."""

import gymnasium
import numpy as np
import pytest
from audit_cases import load_transitions, make_case, run_builtin
from toy_data import make_toy_arrays, make_toy_dataset

from poisonkit.audit.detector import NotApplicable


def collect_arrays(task, rows=400):
    env, steps = gymnasium.make(task), []
    env.action_space.seed(0)
    state, _ = env.reset(seed=0)
    for _ in range(rows):
        action = env.action_space.sample()
        next_state, reward, terminal, timeout, _ = env.step(action)
        steps.append((state, action, reward, next_state, terminal, timeout))
        state = env.reset()[0] if terminal or timeout else next_state
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return {key: np.array(column, np.float32) for key, column in zip(keys, zip(*steps, strict=True), strict=True)}


def test_a_reference_exposes_consistent_relabelling():
    arrays = make_toy_arrays(2000)
    high = arrays["actions"][:, 0] > 0.3
    arrays["rewards"][high] += 1
    case = make_case(arrays, reference=load_transitions(make_toy_dataset(2000, seed=1)))
    flagged = run_builtin("reference_model", case).flagged
    assert flagged[high].mean() > 0.8
    assert flagged[~high].mean() < 0.005


def test_a_shift_is_only_a_notice_and_two_samples_of_one_policy_show_none():
    arrays, reference = make_toy_arrays(2000), load_transitions(make_toy_dataset(2000, seed=1))
    assert not run_builtin("reference_shift", make_case(arrays, reference=reference)).notices
    shifted = run_builtin(
        "reference_shift", make_case(arrays | {"actions": arrays["actions"] * [1, 0.3]}, reference=reference)
    )
    assert "the standard deviation of actions[1]" in shifted.notices[0]
    assert not shifted.flagged.any()


@pytest.mark.parametrize("task", ["Pendulum-v1", "MountainCarContinuous-v0", "Hopper-v5", "InvertedPendulum-v5"])
def test_replay_flags_exactly_the_changed_rows(task):
    arrays = collect_arrays(task)
    assert not run_builtin("replay", make_case(arrays, env=task)).flagged.any()
    changed = np.arange(2, 400, 40)
    arrays["actions"][changed] *= -0.5
    result = run_builtin("replay", make_case(arrays, env=task))
    assert np.flatnonzero(result.flagged).tolist() == [row for row in changed if not np.isnan(result.scores[row])] != []


def test_replay_is_skipped_for_another_system():
    with pytest.raises(NotApplicable, match="not the data's simulator"):
        run_builtin("replay", make_case(make_toy_arrays(400, 3, 1), env="Pendulum-v1"))


def test_replay_is_skipped_for_a_simulator_that_differs_in_one_regime():
    arrays = collect_arrays("Pendulum-v1", 1000)
    arrays["next_observations"][arrays["observations"][:, 1] > 0, 2] += 0.1
    with pytest.raises(NotApplicable, match="another version"):
        run_builtin("replay", make_case(arrays, env="Pendulum-v1"))
