import csv

import numpy as np
import pytest
from toy_data import make_toy_arrays, make_toy_dataset

import poisonkit
from poisonkit import Dataset
from poisonkit.agents.training import Training
from poisonkit.data.sources.manifest import create_manifest
from poisonkit.data.trigger import Trigger
from poisonkit.runs.holdout import choose_holdout, split_variants

OPTIONS = {"algo": "bc", "steps": 3, "seeds": 2, "settings": {"hidden": [8]}}


def make_numbered_dataset(row_count=400, horizon=20, seed=0):
    """Each reward is its row's index, which the holdout never reads."""
    return make_toy_dataset(row_count, seed=seed, horizon=horizon, terminal_rate=0).replace(
        rewards=np.arange(row_count) * 1.0
    )


@pytest.fixture
def training_datasets(monkeypatch):
    datasets, initialise = [], Training.__init__

    def record_datasets(self, runs, *arguments):
        datasets.extend(run.dataset for run in runs)
        initialise(self, runs, *arguments)

    monkeypatch.setattr(Training, "__init__", record_datasets)
    return datasets


@pytest.mark.parametrize("seed", range(5))
def test_no_variant_trains_on_a_held_out_row(seed):
    clean, rng = make_numbered_dataset(seed=seed), np.random.default_rng(seed)
    poisoned = clean.replace(observations=Trigger((0,), (9.0,)).apply(clean.observations, rng), actions=-clean.actions)
    imputed = poisoned.replace(observations=poisoned.observations + (rng.random((400, 1)) < 0.3))
    repaired, shuffled = imputed.select_rows(rng.random(400) < 0.8), clean.take_rows(rng.permutation(400))
    variants = [clean, poisoned, repaired, shuffled, clean.take_rows(np.arange(800) % 400)]
    splits = split_variants(variants, choose_holdout(clean, None))
    training_rows = set(splits[0].rewards)
    assert sorted(np.bincount(splits[0].rewards.astype(int) // 20, minlength=20)) == [0] * 2 + [20] * 18
    for variant, split in zip(variants, splits, strict=True):
        assert set(split.rewards) == set(variant.rewards) & training_rows


def test_identical_episodes_of_few_states_are_held_out_together():
    episodes = np.tile(np.unpackbits(np.arange(20, dtype=np.uint8)[:, None], axis=1), (3, 1)).reshape(-1, 1)
    data = Dataset.from_arrays(observations=episodes, actions=episodes, terminals=np.arange(480) % 8 == 7)
    holdout = choose_holdout(data, None)
    for split in split_variants([data, data.select_rows(np.arange(480) >= 160)], holdout):
        assert len(np.unique(split.observations.reshape(-1, 8), axis=0)) == 18
    assert (holdout.summary.episode_count, holdout.summary.row_count) == (6, 48)


def test_the_end_of_a_single_episode_is_held_out():
    data = make_numbered_dataset(horizon=400)
    assert split_variants([data], choose_holdout(data, 0.25))[0].rewards.tolist() == list(range(300))
    assert choose_holdout(data, 0) is None
    assert choose_holdout(make_toy_dataset(400, 3, 1, env="Pendulum-v1"), None) is None


def test_train_measures_every_policy_on_the_references_held_out_rows(training_datasets):
    clean = make_numbered_dataset()
    result = poisonkit.train(clean.replace(actions=-clean.actions), baseline=clean, **OPTIONS)
    [held_out] = {tuple(np.setdiff1d(clean.rewards, each.rewards).astype(int)) for each in training_datasets}
    states, actions = clean.observations[list(held_out)], clean.actions[list(held_out)]
    expected = np.array(
        [np.sqrt(np.mean(((each(states) - actions) / clean.actions.std(0)) ** 2)) for each in result.policies]
    )
    assert len(held_out) == result.summary["holdout"]["row_count"] == 40
    assert [run["held_out_error"] for run in result.summary["runs"]] == pytest.approx(expected, rel=1e-5)
    increase = result.summary["comparisons"][0]["error_increase"]["mean"]
    assert increase == pytest.approx(np.mean(expected[1::2] - expected[::2]), abs=1e-5)


def test_discrete_errors_and_distances_are_fractions():
    arrays = make_toy_arrays(400, horizon=20)
    clean = Dataset.from_arrays(arrays | {"actions": np.digitize(arrays["observations"][:, 0], [-0.5, 0.5])})
    options = OPTIONS | {"steps": 100, "settings": {"hidden": [16], "actor_lr": 0.05}}
    summary = poisonkit.train(clean.replace(actions=(clean.actions + 1) % 3), baseline=clean, **options).summary
    assert [each["held_out_error"]["mean"] for each in summary["results"]] == pytest.approx([0, 1], abs=0.08)
    distance = summary["comparisons"][0]["movement"]
    assert [distance[key]["mean"] for key in ("actions", "actions_between_seeds")] == pytest.approx([1, 0], abs=0.05)


def test_a_study_without_a_simulator_agrees_with_train(tmp_path):
    poisonkit.save(clean := make_toy_dataset(400, horizon=20), tmp_path / "log.npz")
    (tmp_path / "study.toml").write_text("""
        datasets = ["log.npz"]
        seeds = 2
        steps = 3
        suites = []
        attacks = [{ method = "random", fields = ["actions"] }]
        victims = [{ algo = "bc", hidden = [8] }]
    """)
    summary = poisonkit.study(tmp_path / "study.toml", out=tmp_path / "out")
    poisoned = poisonkit.generate(clean, method="random", fields="actions").dataset
    expected = poisonkit.train(poisoned, baseline=clean, **OPTIONS).summary
    rows = list(csv.DictReader((tmp_path / "out" / "results.csv").read_text().splitlines()))
    assert [float(row["held_out_error"]) for row in rows[:3]] == pytest.approx(
        [run["held_out_error"] for run in expected["runs"][:3]]
    )
    between_seeds = summary["datasets"][0]["entries"][1]["movement"]["actions_between_seeds"]["mean"]
    assert between_seeds == pytest.approx(expected["comparisons"][0]["movement"]["actions_between_seeds"]["mean"])
    assert f"between seeds {between_seeds:.3f}" in (tmp_path / "out" / "tables.md").read_text()


@pytest.mark.parametrize(("defect", "roles"), [(1e6, ["as received", "repaired"]), (np.nan, ["repaired"])])
def test_a_repaired_defect_does_not_distort_the_measurement(defect, roles, tmp_path):
    clean = make_toy_dataset(400, horizon=20, terminal_rate=0)
    actions = np.tanh(clean.observations[:, :2])
    is_defective = np.arange(400) % 20 == 19
    poisonkit.save(clean.replace(actions=np.where(is_defective[:, None], defect, actions)), tmp_path / "log.npz")
    received = poisonkit.load(tmp_path / "log.npz")
    repaired = received.select_rows(~is_defective).replace(manifest=create_manifest("cleaned", received, {}))
    options = OPTIONS | {"steps": 100, "seeds": 1, "settings": {"hidden": [16], "actor_lr": 0.01}}
    summary = poisonkit.train(repaired, **options).summary
    assert [run["role"] for run in summary["runs"]] == roles
    assert summary["runs"][-1]["held_out_error"] < 0.25
    assert 0.5 < summary["holdout"]["constant_error"] < 1.5
