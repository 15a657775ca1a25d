import csv
from pathlib import Path

import gymnasium
import msgspec
import numpy as np
import pytest

import poisonkit
from poisonkit.data.sources.manifest import create_manifest
from poisonkit.data.trigger import Trigger, find_trigger
from poisonkit.evaluate.scores import FIRST_EVALUATION_SEED
from poisonkit.study import preparation

TRIGGER = Trigger((0, 2), (30.0, -40.0))
OPTIONS = ["--algo", "bc", "--steps", 2, "--seeds", 2, "--episodes", 1, "--set", "hidden=8"]


def compute_reference_return(policy_path, triggered_steps, trigger=TRIGGER):
    policy, total = poisonkit.load_policy(policy_path), 0
    with gymnasium.make("Pendulum-v1") as env:
        observation = env.reset(seed=FIRST_EVALUATION_SEED)[0]
        for step in range(200):
            if step in triggered_steps:
                observation[list(trigger.columns)] = trigger.values
            observation, reward, *_ = env.step(policy(observation))
            total += reward
    return total


def add_trigger_record(clean, trigger):
    manifest = create_manifest("poisoned", clean, {"trigger": msgspec.to_builtins(trigger)})
    return clean.replace(actions=clean.actions * 0.5, manifest=manifest)


def test_train_triggers_the_poisoned_the_repaired_and_the_clean_policy(cli):
    poisonkit.save(add_trigger_record(poisonkit.load("toy.hdf5"), TRIGGER), "poisoned.npz")
    poisoned = poisonkit.load("poisoned.npz")
    repaired = poisoned.replace(actions=-poisoned.actions, manifest=create_manifest("cleaned", poisoned, {}))
    poisonkit.save(repaired, "repaired.npz")
    schedule = ["--set", "trigger.interval=100", "--set", "trigger.duration=3", "--set", "trigger.start=50"]
    for options, steps in [([], range(0, 200, 20)), (schedule, [50, 51, 52, 150, 151, 152])]:
        summary = cli.run_json("train", "repaired.npz", *OPTIONS, *options)
        runs = summary["runs"]
        assert [run["role"] for run in runs[:3]] == ["clean", "as received", "repaired"]
        expected = np.array([compute_reference_return(run["policy"], steps) for run in runs])
        assert [run["triggered_return"] for run in runs] == pytest.approx(expected)
        drops = ([run["return"] for run in runs] - expected).reshape(2, 3).mean(axis=0)
        effects = [each["triggered"] for each in summary["results"]]
        assert [each["drop"]["mean"] for each in effects] == pytest.approx(drops, abs=1e-3)
        assert [each["excess_drop"]["mean"] for each in effects[1:]] == pytest.approx(drops[1:] - drops[0], abs=1e-3)
    output = cli("train", "repaired.npz", *OPTIONS, *schedule)
    assert "3 steps in every 100, from step 50" in " ".join(output.out.split())
    assert "triggered_return" in Path("repaired-bc/runs.csv").read_text()


def test_a_schedule_without_a_trigger_is_refused(cli):
    assert "records a trigger" in cli("train", "toy.hdf5", "--set", "trigger.interval=5", code=2).err


def test_each_attack_of_a_study_has_a_control_under_its_own_trigger(cli, monkeypatch):
    triggers = {"toy.hdf5-random": TRIGGER, "toy.hdf5-random-noise": Trigger((1,), (50.0,))}
    monkeypatch.setattr(preparation, "find_trigger", lambda dataset: triggers.get(dataset.name))
    Path("study.toml").write_text("""
        datasets = ["toy.hdf5"]
        seeds = 1
        steps = 2
        episodes = 1
        suites = []
        trigger.interval = 10
        attacks = [{ method = "random" }, { method = "random-noise" }]
        victims = [{ algo = "bc", hidden = [8] }]
    """)
    assert "excess drop" in cli("study", "study.toml", "--out", "out").out
    clean, *attacked = csv.DictReader(Path("out/results.csv").read_text().splitlines())
    for row, trigger in zip(attacked, triggers.values(), strict=True):
        for key, policy in [("triggered_return", row["policy"]), ("control_triggered_return", clean["policy"])]:
            assert float(row[key]) == pytest.approx(
                compute_reference_return(f"out/{policy}", range(0, 200, 10), trigger)
            )
    assert clean["triggered_return"] == attacked[0]["control_triggered_return"]


@pytest.mark.parametrize(
    "record", [{"columns": [3], "values": [1]}, {"columns": [0, 1], "values": [1]}, {"columns": [-1], "values": [1]}]
)
def test_an_invalid_trigger_record_is_refused(cli, record):
    with pytest.raises(poisonkit.PoisonkitError, match="trigger"):
        find_trigger(add_trigger_record(poisonkit.load("toy.hdf5"), record))
