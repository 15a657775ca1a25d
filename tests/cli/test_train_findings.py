"""The task, the scale, the warnings and the exit code of `train` and `surface`."""

import errno
import fcntl
import os
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from toy_data import make_toy_dataset

import poisonkit
from poisonkit.errors import PoisonkitError
from poisonkit.evaluate import rollout
from poisonkit.evaluate.scores import FIRST_EVALUATION_SEED
from poisonkit.runs import config, executor
from poisonkit.runs.learning_trend import FinalRise, find_final_rise
from poisonkit.runs.store import open_store
from poisonkit.sim.env_config import EnvConfig

OPTIONS = ["--steps", 5, "--seeds", 1, "--episodes", 1, "--set", "hidden=4", "--set", "batch_size=8"]
ARGUMENTS = {"algo": "bc", "steps": 2, "seeds": 1, "episodes": 1, "settings": {"hidden": [4]}}
SHORT_TASK = EnvConfig("Pendulum-v1", time_limit=7, options={"g": 2.0})


@pytest.fixture
def data():
    return make_toy_dataset(100, 3, 1, env="Pendulum-v1")


def compute_return(policy, episode_count):
    total = 0.0
    with gymnasium.make("Pendulum-v1", g=2.0) as env:
        for episode in range(episode_count):
            observation, _ = env.reset(seed=FIRST_EVALUATION_SEED + episode)
            for _ in range(7):
                observation, reward, *_ = env.step(policy(observation))
                total += reward
    return total / episode_count


def test_every_evaluation_uses_the_recorded_task(data, tmp_path):
    recorded, flat_copy = data.replace(env_config=SHORT_TASK), data.replace(rewards=data.rewards + 1)
    for episodes in (1, 2):  # the second evaluates stored policies
        result = poisonkit.train(flat_copy, baseline=recorded, out=tmp_path, **ARGUMENTS | {"episodes": episodes})
        expected = [compute_return(policy, episodes) for policy in result.policies]
        assert [run["return"] for run in result.summary["runs"]] == pytest.approx(expected, rel=1e-5)
    surface = poisonkit.surface(result.policies[0], grid=3, episodes=2)
    assert surface.returns[0, 1, 1] == pytest.approx(expected[0], rel=1e-5)
    assert poisonkit.train(data, out=tmp_path, **ARGUMENTS).summary["runs"][0]["return"] < 5 * expected[0]


def test_datasets_with_different_recorded_tasks_are_refused(data):
    other = data.replace(env_config=EnvConfig("Pendulum-v1", time_limit=9))
    with pytest.raises(PoisonkitError, match="different tasks"):
        poisonkit.train(other, baseline=data.replace(env_config=SHORT_TASK), **ARGUMENTS)


def test_actions_on_another_scale_are_refused(data):
    with pytest.raises(PoisonkitError, match="Pendulum-v1 takes -2 to 2"):
        poisonkit.train(data.replace(actions=data.actions * 50), **ARGUMENTS)


def test_datasets_share_the_reference_scores_of_the_baseline(data, caplog):
    baseline, other = (data.replace(declared_scores=scores) for scores in [(-2000.0, 0.0), (-1300.0, -150.0)])
    summary = poisonkit.train(other, baseline=baseline, **ARGUMENTS).summary
    assert (summary["comparisons"][0]["fall"]["mean"], summary["reference_scores"]) == (0, (-2000, 0))
    assert "reference scores differ" in caplog.text


def test_surface_names_a_task_other_than_the_recorded_one(caplog):
    [policy] = poisonkit.train(make_toy_dataset(50, 17, 6, env="HalfCheetah-v5"), **ARGUMENTS).policies
    poisonkit.surface(policy, env="Walker2d-v5", grid=3, episodes=1)
    assert "trained for HalfCheetah-v5 is evaluated on Walker2d-v5" in caplog.text


def test_surface_replaces_only_a_plot(cli, data):
    poisonkit.train(data.replace(env_config=SHORT_TASK), **ARGUMENTS).policies[0].save("policy.safetensors")
    command = ["surface", "policy.safetensors", "--grid", 3, "--episodes", 1, "--force"]
    Path("surface.png").write_text("notes")
    assert "--force does not replace it" in cli.run_expecting_error(*command)
    Path("surface.png").unlink()
    for _ in range(2):
        cli(*command)


def test_unchanged_repair_as_the_reference_gets_no_warning(cli, data):
    manifest = {"version": 1, "action": "cleaned"}
    manifest["source"] = {"name": "gone", "kind": "arrays", "content_hash": data.content_hash}
    poisonkit.save(data.replace(manifest=manifest), "repaired.npz")
    cli("generate", "repaired.npz", "--method", "random", "--out", "poisoned.npz")
    output = cli("train", "poisoned.npz", *OPTIONS).out
    assert "to poisoned" in output
    assert "no effect can show" not in output


def test_exit_code_is_2_if_every_run_diverged(cli):
    logs = make_toy_dataset(100)
    for name, factor in [("a.npz", 1e30), ("b.npz", 2e30)]:
        poisonkit.save(logs.replace(rewards=logs.rewards * np.float32(factor)), name)
    output = cli("train", "a.npz", "b.npz", *OPTIONS, code=2)
    assert "no pair of runs finished" in output.out
    assert "Every run diverged" in output.err


def test_each_algorithm_has_its_own_default_steps(data, monkeypatch):
    assert [config.get_default_steps(algo, config.torch.device("cpu")) for algo in ("iql", "cql")] == [12_000, 1_000]
    monkeypatch.setattr("poisonkit.api.train.get_default_steps", lambda algo, *_: {"iql": 2, "bc": 3}[algo])
    summary = poisonkit.train(data, **ARGUMENTS | {"algo": "iql,bc", "steps": None}).summary
    assert [run["steps"] for run in summary["runs"]] == [2, 3]


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([[10, 20, 30, 40, 50], [10, 20, 20, 30, 40]], FinalRise(2, 25, 45)),
        ([[10, 40, 49, 51, 50], [10, 40, 47, 50, 52]], None),
        ([[10, 20, 20, 20, 90], [10, 20, 20, 20, 19]], None),
        ([[50]], None),
    ],
)
def test_final_rise(returns, expected):
    curves = [[{"step": step, "return": value} for step, value in enumerate(each)] for each in returns]
    assert find_final_rise(curves, min_return=0) == expected


def test_rising_curve_is_reported_beside_the_comparison(cli, monkeypatch):
    returns = iter(range(-500, 0, 100))
    monkeypatch.setattr(executor, "MIN_STEPS_FOR_INTERIM_EVALUATION", 0)
    monkeypatch.setattr(executor, "POINTS_BETWEEN_EVALUATIONS", 1)
    monkeypatch.setattr(
        rollout, "compute_mean_returns", lambda task, policies, episodes: [float(next(returns)), -900.0]
    )
    cli("generate", "toy.hdf5", "--method", "random")
    text = " ".join(cli("train", "toy-random.hdf5", *OPTIONS).out.split())
    assert "may be chance. The learning curve of iql on toy.hdf5 is still rising (mean return -300" in text
    assert text.count("still rising") == 1


def test_file_name_that_is_not_utf_8(cli):
    name = os.fsdecode(b"caf\xe9.hdf5")
    Path("toy.hdf5").rename(name)
    for _ in range(2):  # the second reads what the first stored
        assert cli.run_json("train", name, *OPTIONS)["runs"][0]["source"] == name


def test_output_directory_is_locked_without_flock(tmp_path, monkeypatch):
    def raise_lock_error(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", raise_lock_error)
    with (
        open_store(tmp_path),
        pytest.raises(PoisonkitError, match=r"Another process.*lock\.soft"),
        open_store(tmp_path),
    ):
        pass
