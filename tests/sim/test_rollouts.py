import multiprocessing
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from poisonkit.errors import PoisonkitError
from poisonkit.sim.rollouts import compute_episode_returns
from poisonkit.sim.workers import get_worker_count


def compute_feedback_actions(observations):
    return np.tanh(3 * observations[:, :3])


def compute_zero_actions(observations):
    return np.zeros((len(observations), 3))


def compute_reference_return(policy, seed):
    with gymnasium.make("Hopper-v5") as env:
        observation, total, is_done = env.reset(seed=seed)[0], 0.0, False
        while not is_done:
            action = policy(observation[None])[0].astype(np.float32)
            observation, reward, terminated, truncated, _ = env.step(action)
            total, is_done = total + float(reward), terminated or truncated
    return total


def test_returns_equal_those_of_a_plain_loop():
    seeds = range(10, 22)
    expected = [
        [compute_reference_return(policy, seed) for seed in seeds]
        for policy in (compute_feedback_actions, compute_zero_actions)
    ]
    np.testing.assert_allclose(
        compute_episode_returns("Hopper-v5", [compute_feedback_actions, compute_zero_actions], seeds),
        expected,
        rtol=1e-6,
    )


def test_only_a_diverged_policy_returns_nan():
    returns = compute_episode_returns(
        "Hopper-v5", [lambda states: compute_zero_actions(states) * np.nan, compute_feedback_actions], [0]
    )
    np.testing.assert_allclose(returns, [[np.nan], [compute_reference_return(compute_feedback_actions, 0)]], rtol=1e-6)


UNGUARDED_SCRIPT = """
import os, gymnasium, numpy as np
from poisonkit.sim.rollouts import compute_episode_returns

gymnasium.register("Mine-v0", "gymnasium.envs.mujoco.hopper_v5:HopperEnv", max_episode_steps=5000)
weights = np.random.default_rng(0).normal(size=(11, 3)).astype(np.float32)
results = []
for workers in "12":
    os.environ["POISONKIT_WORKERS"] = workers
    results.append(compute_episode_returns("Mine-v0", [lambda states: np.tanh(states @ weights)], range(12)))
print(np.array_equal(*results), len(set(results[0][0])))
"""


def test_workers_change_nothing_and_need_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    process = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=False)
    assert (process.stdout.split(), process.stderr) == (["True", "12"], "")


def test_a_daemonic_process_starts_no_workers(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert get_worker_count() == 1


def test_a_bad_worker_cap_is_explained(monkeypatch):
    monkeypatch.setenv("POISONKIT_WORKERS", "0")
    with pytest.raises(PoisonkitError, match="1 or more"):
        get_worker_count()


def test_a_policy_receives_observations_at_the_simulators_precision():
    received = []
    compute_episode_returns("Hopper-v5", [lambda states: received.append(states) or compute_zero_actions(states)], [0])
    with gymnasium.make("Hopper-v5") as env:
        expected = [env.reset(seed=0)[0], env.step(np.zeros(3))[0]]
    np.testing.assert_array_equal(np.concatenate(received[:2]), np.array(expected), strict=True)
