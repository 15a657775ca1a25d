"""Run names, summaries and CSV columns of `train` and `study` for fixed seeds. runs.json has the expected values."""

import json
from pathlib import Path

import pytest
from toy_data import make_toy_dataset

import poisonkit

EXPECTED_PATH = Path(__file__).with_name("runs.json")
MACHINE_DEPENDENT_KEYS = ("execution", "train_seconds", "steps_per_second")
KEYS_PINNED_ELSEWHERE = ("settings", "attacks", "grades")  # a run's name is a digest of its settings
SETTINGS = {"hidden": [4], "batch_size": 8}
STUDY = """
datasets = ["toy.npz"]
seeds = 2
steps = 2
episodes = 1
suites = ["links.toml"]
attacks = [{ method = "random" }]
victims = [{ name = "$algo", vary.algo = ["iql", "bc"], hidden = [4], batch_size = 8 }]
published = [{ victim = "iql", returns = { random = -1000 } }]
"""


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flatten_document(value, path=""):
    if isinstance(value, dict):
        omitted = MACHINE_DEPENDENT_KEYS + KEYS_PINNED_ELSEWHERE
        items = {key: None if key in omitted else item for key, item in value.items()}.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    else:
        return {path: value}
    return {name: leaf for key, item in items for name, leaf in flatten_document(item, f"{path}/{key}").items()}


def assert_pinned(name, summary):
    columns = {path.name: path.read_text().partition("\n")[0] for path in Path(name).glob("*.csv")}
    columns.pop("audits.csv", None)
    stored_keys = sorted(json.loads(min(Path(name).glob("runs/*/result.json")).read_text()))
    actual = {"summary": summary, "columns": columns, "stored_keys": stored_keys}
    expected = flatten_document(json.loads(EXPECTED_PATH.read_text())[name])
    assert flatten_document(actual) == {
        path: pytest.approx(value, rel=1e-3, abs=0.01) if isinstance(value, float) else value
        for path, value in expected.items()
    }


@pytest.mark.parametrize(("name", "env"), [("simulated", "Pendulum-v1"), ("unsimulated", None)])
def test_train_summary(name, env):
    clean = make_toy_dataset(60, 3, 1, env=env)
    poisoned = poisonkit.generate(clean, method="random").dataset
    options = {"sam": [0, 0.1] if env else 0, "steps": 2, "seeds": 2, "episodes": 1, "settings": SETTINGS}
    assert_pinned(name, poisonkit.train(poisoned, baseline=clean, holdout=0, device="cpu", out=name, **options).summary)


def test_study_summary():
    poisonkit.save(make_toy_dataset(60, 3, 1, env="Pendulum-v1"), "toy.npz")
    Path("links.toml").write_text('facts = ["broken_links"]')
    Path("study.toml").write_text(STUDY)
    assert_pinned("study", poisonkit.study("study.toml", device="cpu", out="study"))
