"""Plug-in defences in a study file."""

import csv
from pathlib import Path

import numpy as np
import pytest
from toy_data import make_toy_dataset

import poisonkit
from poisonkit.defences.base import Defence, DefenceRefusedError, DefenceResult
from poisonkit.defences.registry import DEFENCES
from poisonkit.settings import Settings

STUDY = """
datasets = ["toy.npz"]
seeds = 1
steps = 2
episodes = 1
suites = []
attacks = [{ method = "random" }]
victims = [{ algo = "bc", hidden = [4] }]
"""


class ScaleConfig(Settings, frozen=True):
    factor: float = 1.0


def scale_actions(dataset, context):
    if context.config.factor < 0:
        raise DefenceRefusedError("factor is negative.")
    return DefenceResult(dataset.replace(actions=dataset.actions * context.config.factor))


@pytest.fixture(autouse=True)
def _register_defence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(DEFENCES, "scale", Defence(scale_actions, ScaleConfig))
    poisonkit.save(make_toy_dataset(50, 3, 1, env="Pendulum-v1"), "toy.npz")


def run_study(defences, **options):
    Path("study.toml").write_text(f"defences = {defences}{STUDY}")
    return poisonkit.study("study.toml", out="out", **options)


def test_configured_defences_are_applied_compared_and_reported():
    defences = '["none", { method = "scale", name = "times $factor", vary.factor = [0.5, -1] }]'
    summary = run_study(defences)
    _, undefended, defended = summary["runs"]
    poisoned = poisonkit.generate("toy.npz", method="random").dataset
    assert defended["defence"] == "times 0.5"
    assert defended["data_hash"] == poisoned.replace(actions=poisoned.actions / 2).content_hash
    gain = summary["datasets"][0]["entries"][-1]["over_undefended"]["mean"]
    assert gain == pytest.approx(defended["return"] - undefended["return"])
    tables = Path("out/tables.md").read_text()
    assert "| random | times 0.5 |" in tables
    assert "run for 1 seed of random. factor is negative." in tables
    with Path("out/results.csv").open() as file:
        assert list(csv.DictReader(file))[-1]["defence_settings"] == '{"method": "scale", "factor": 0.5}'
    assert run_study(defences, dry_run=True)["runs_left"] == 0


@pytest.mark.parametrize("env", ["Pendulum-v1", None])
def test_a_variant_with_nan_is_trained_only_after_its_defence(monkeypatch, env):
    def drop_rows(data, context):
        return DefenceResult(data.select_rows(np.isfinite(data.actions).all(axis=1)))

    monkeypatch.setitem(DEFENCES, "drop", Defence(drop_rows))
    poisonkit.save(make_toy_dataset(500, 3, 1, env=env), "toy.npz", force=True)
    study = STUDY.replace('"random"', '"fault", name = "nan", variant = "non_finite", fields = "actions"')
    Path("study.toml").write_text(f'defences = ["none", "drop"]{study}')
    runs = poisonkit.study("study.toml", out="out")["runs"]
    assert [(run["attack"], run["defence"]) for run in runs] == [("none", "none"), ("nan", "drop")]
    assert "No undefended run for 1 seed of nan" in Path("out/tables.md").read_text()
    assert poisonkit.study("study.toml", out="out", dry_run=True)["runs_left"] == 0


def test_defence_runs_again_only_after_a_change_in_its_code(monkeypatch):
    def get_data_hash(apply):
        monkeypatch.setitem(DEFENCES, "scale", Defence(apply))
        return run_study('["scale"]')["runs"][1]["data_hash"]

    halved = get_data_hash(lambda data, context: DefenceResult(data.replace(actions=data.actions / 2)))
    assert halved != get_data_hash(lambda data, context: DefenceResult(data.replace(actions=data.actions / 4)))
    assert halved == get_data_hash(lambda data, context: DefenceResult(data.replace(actions=data.actions / 2)))
    assert len(list(Path("out/data").glob("defended-*"))) == 2


@pytest.mark.parametrize(
    ("defences", "message"),
    [
        ('["mine.py"]', "Unknown defence 'mine.py'"),
        ('[{ method = "scale", facter = 2 }]', "Did you mean 'factor'"),
        ('[{ method = "scale", name = "none" }]', "'none' is reserved"),
        ("[{ factor = 2 }]", "lacks `method`"),
    ],
)
def test_invalid_defence_is_refused_before_any_work(defences, message):
    with pytest.raises(poisonkit.PoisonkitError, match=message):
        run_study(defences)
    assert not Path("out").exists()
