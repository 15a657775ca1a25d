import csv
import itertools
import json
import statistics
from pathlib import Path

import numpy as np
import pytest
from commands import TINY
from toy_data import make_toy_dataset

import poisonkit
from poisonkit.data.formats.saving import save
from poisonkit.engine.population import Population
from poisonkit.runs import executor

SHORT = ["--steps", 20, "--episodes", 1, *TINY]


@pytest.fixture
def poisoned(cli):
    return cli.run_json("generate", "toy.hdf5", "--method", "random", "--out", "bad.hdf5")["out"]


def test_the_clean_source_is_found_and_paired(cli, poisoned):
    summary = cli.run_json("train", poisoned, "--seeds", 3, *SHORT)
    assert [source["role"] for source in summary["sources"]] == ["clean", "poisoned"]
    returns = {(run["role"], run["seed"]): run["return"] for run in summary["runs"]}
    drops = [returns["clean", seed] - returns["poisoned", seed] for seed in range(3)]
    drop = summary["comparisons"][0]["fall"]
    assert drop["mean"] == pytest.approx(statistics.mean(drops))
    assert drop["high"] - drop["mean"] == pytest.approx(4.3027 * statistics.stdev(drops) / 3**0.5, rel=1e-4)
    assert poisonkit.load_policy(summary["runs"][0]["policy"])(np.zeros(3)).shape == (1,)
    with Path("bad-iql/curves.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 6 * 20
    text = cli("train", poisoned, "--seeds", 3, *SHORT)
    assert "Population" not in text.err
    assert "clean to poisoned" in text.out
    assert "is undertrained" in text.out
    assert "0.002% of the 1,000,000 steps" in text.out


def test_changed_source_is_not_labelled_clean(cli, poisoned):
    save(make_toy_dataset(400, 3, 1, seed=9), "toy.hdf5")
    output = cli("train", poisoned, "--seeds", 1, *SHORT, code=2)
    assert "no harm was measured" in output.err
    assert "now holds other data" in output.err
    assert "clean" not in output.out
    named = cli.run_json("train", poisoned, "--seeds", 1, "--baseline", "toy.hdf5", *SHORT)
    assert [source["role"] for source in named["sources"]] == ["baseline", "poisoned"]


def test_every_combination_is_trained_and_differenced(cli):
    summary = cli.run_json(
        "train", "toy.hdf5", "--algo", "iql,riql", "--sam", "0,.1", "--seeds", 2, "--set", "sigma=2", *SHORT
    )
    returns = {(run["algo"], run["sam"], run["seed"]): run["return"] for run in summary["runs"]}
    assert set(returns) == set(itertools.product(("iql", "riql"), (0, 0.1), (0, 1)))
    assert len(summary["differences"]) == 4
    for each in summary["differences"]:
        gains = [returns[*each["of"], seed] - returns[*each["over"], seed] for seed in (0, 1)]
        assert each["gain"]["mean"] == pytest.approx(statistics.mean(gains))


@pytest.mark.parametrize("interrupted_stage", ["training", "saving"])
def test_resumed_run_equals_uninterrupted_run(cli, poisoned, monkeypatch, interrupted_stage):
    command = ["train", poisoned, "--algo", "td3bc", "--seeds", 2, *SHORT]
    whole = cli.run_json(*command, "--out", "whole")["runs"]
    owner, name, calls = (Population, "train", 8) if interrupted_stage == "training" else (poisonkit.Policy, "save", 2)
    original, count = getattr(owner, name), itertools.count(1)

    def raise_interrupt(*arguments):
        if next(count) == calls:
            raise KeyboardInterrupt
        original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(executor, "CHECKPOINT_SECONDS", 0)
        patch.setattr(owner, name, raise_interrupt)
        cli(*command, "--out", "broken", code=130)
    assert f"checkpoint at step {7 if interrupted_stage == 'training' else 20}" in cli(*command, "--out", "broken").err
    for a, b in zip(whole, cli.run_json(*command, "--out", "broken")["runs"], strict=True):
        assert a["curve"] == b["curve"]
        assert Path(a["policy"]).read_bytes() == Path(b["policy"]).read_bytes()
    assert not list(Path("broken/pending").iterdir())


def test_other_episode_count_evaluates_the_stored_policies(cli, poisoned):
    def train_and_read_runs(episodes, out):
        output = cli("train", poisoned, "--seeds", 2, *SHORT, "--episodes", episodes, "--out", out)
        runs = json.loads(Path(out, "summary.json").read_text())["runs"]
        return "Population" in output.err, [(run["return"], run["episodes"], run["curve"]) for run in runs]

    (trained, one), (_, three) = train_and_read_runs(1, "kept"), train_and_read_runs(3, "fresh")
    assert trained
    assert one != three
    assert train_and_read_runs(3, "kept") == train_and_read_runs(3, "kept") == (False, three)
    assert train_and_read_runs(1, "kept") == (False, one)


def test_diverged_run_is_reported_and_excluded_from_means(cli):
    data = poisonkit.load("toy.hdf5")
    save(data.replace(rewards=data.rewards * np.float32(1e30)), "huge.hdf5")
    command = ["train", "huge.hdf5", "--baseline", "toy.hdf5", "--seeds", 2, *SHORT]
    summary = cli.run_json(*command)
    assert [(run["diverged"], run["policy"] is None) for run in summary["runs"]] == [(False, False), (True, True)] * 2
    assert summary["comparisons"][0]["fall"] == {"mean": None, "low": None, "high": None, "seeds": 0, "left_out": 2}
    assert cli(*command).out.count("Diverged: iql on huge") == 2


def test_policy_distance_is_reported_without_simulator(cli):
    save(make_toy_dataset(300), "logs.hdf5")
    cli("generate", "logs.hdf5", "--method", "random")
    command = ["train", "logs-random.hdf5", "--seeds", 1, *SHORT]
    summary = cli.run_json(*command)
    clean, poisoned = (
        poisonkit.load_policy(run["policy"])(make_toy_dataset(300).observations) for run in summary["runs"]
    )
    differences = np.mean((clean - poisoned) ** 2, axis=0) ** 0.5 / make_toy_dataset(300).actions.std(axis=0)
    assert summary["comparisons"][0]["movement"]["actions"]["mean"] == pytest.approx(differences.max(), rel=1e-4)
    assert summary["runs"][0]["return"] is None
    assert "no measure of return" in cli(*command).out


def test_a_wide_action_does_not_hide_the_reversal_of_a_narrow_one():
    data = make_toy_dataset(300, 3, 2)
    unit = np.tanh(data.observations[:, :2])
    logs, flipped = (data.replace(actions=unit * np.float32([100, sign / 1000])) for sign in (1, -1))
    settings = {"hidden": [16, 16], "actor_lr": 0.01}
    summary = poisonkit.train(flipped, baseline=logs, algo="bc", steps=200, seeds=2, settings=settings).summary
    distance = summary["comparisons"][0]["movement"]
    assert distance["actions"]["mean"] == pytest.approx(2, abs=0.2)
    assert distance["actions_between_seeds"]["mean"] < 0.2


def test_repeated_options_accumulate_and_victim_without_sam_gets_rho_zero(cli):
    options = ["--algo", "iql", "--algo", "bc", "--sam", 0, "--sam", 0.1, "--seeds", 1, *SHORT]
    runs = cli.run_json("train", "toy.hdf5", *options)["runs"]
    assert [(run["algo"], run["sam"]) for run in runs] == [("iql", 0), ("iql", 0.1), ("bc", 0)]
    assert f"surface {runs[0]['policy']} {runs[1]['policy']}" in " ".join(
        cli("train", "toy.hdf5", *options).out.split()
    )


def test_equal_data_is_reported_as_identical(cli):
    text = " ".join(cli("train", "toy.hdf5", "--baseline", "toy.hdf5", "--seeds", 2, *SHORT).out.split())
    assert "is identical to" in text
    assert "Not significant" not in text


def test_hidden_sizes_accept_brackets(cli):
    [run] = cli.run_json("train", "toy.hdf5", "--steps", 1, "--seeds", 1, "--episodes", 1, "--set", "hidden=[4, 5]")[
        "runs"
    ]
    assert run["settings"]["hidden"] == [4, 5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--algo sac", "Unknown algorithm"),
        ("--algo cql --sam 0.1", "SAM works with iql and riql"),
        ("--algo iql,cql --sam 0.1", "not cql"),
        ("--algo cql --sam 0,0.1", "not cql"),
        ("--sam -1", "sam cannot be"),
        ("--sam 0.1 --sam-on critic", "critic"),
        ("--steps 0", "steps cannot be"),
        ("--seeds 0", "seeds cannot be"),
        ("--set sigma=1", "Unknown iql setting"),
        ("--baseline gone.hdf5", "gone.hdf5"),
        ("--out .", "other files"),
    ],
)
def test_invalid_arguments_are_refused_before_training(cli, arguments, message):
    assert message in cli.run_expecting_error("train", "toy.hdf5", *arguments.split())
    assert [path.name for path in Path().iterdir()] == ["toy.hdf5"]


def test_task_with_other_sizes_is_refused_before_training(cli):
    assert "11 observations" in cli("train", "toy.hdf5", "--env", "Hopper-v5", code=2).err
    assert [path.name for path in Path().iterdir()] == ["toy.hdf5"]


def test_the_centre_of_a_surface_is_the_trained_policy(cli):
    runs = cli.run_json("train", "toy.hdf5", "--sam", "0,0.1", "--seeds", 1, *SHORT)["runs"]
    summary = cli.run_json("surface", runs[0]["policy"], Path(runs[1]["policy"]).parent, "--grid", 3, "--episodes", 1)
    assert [each["centre"] for each in summary["surfaces"]] == [run["return"] for run in runs]
    assert len(set(np.ravel(summary["surfaces"][0]["returns"]))) == 9
    assert Path("surface.png").read_bytes().startswith(b"\x89PNG")
    assert "odd" in cli.run_expecting_error("surface", runs[0]["policy"], "--grid", 4)
    assert "radius" in cli.run_expecting_error("surface", runs[0]["policy"], "--radius", 1e30)
    assert "many runs" in cli.run_expecting_error("surface", "toy-iql/runs", "--out", "other.png")
    assert "is not a policy" in cli.run_expecting_error("surface", "toy.hdf5", "--out", "other.png")


def test_unmarked_episode_ends_leave_the_datas_return_unknown(cli):
    save(make_toy_dataset(400, 3, 1, env="Pendulum-v1", horizon=400, terminal_rate=0), "endless.hdf5")
    assert cli.run_json("train", "endless.hdf5", "--seeds", 1, *SHORT)["sources"][0]["return"] is None
    assert "undertraining was not checked" in cli("train", "endless.hdf5", "--seeds", 1, *SHORT).out


def test_an_outlying_action_does_not_rescale_the_policy():
    data = make_toy_dataset(300)
    suspect = data.replace(actions=np.where(np.arange(300)[:, None] == 7, np.float32(50), data.actions))
    summary = poisonkit.train(suspect, baseline=data, steps=1, seeds=1, settings={"actor_lr": 1e-12}).summary
    assert summary["comparisons"][0]["movement"]["actions"]["mean"] < 1e-6


def test_a_deleted_policy_is_trained_again(cli):
    policy = Path(cli.run_json("train", "toy.hdf5", "--seeds", 1, *SHORT)["runs"][0]["policy"])
    before = policy.read_bytes()
    policy.unlink()
    cli("train", "toy.hdf5", "--seeds", 1, *SHORT)
    assert policy.read_bytes() == before
