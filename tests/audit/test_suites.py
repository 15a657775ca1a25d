from pathlib import Path

import numpy as np
import pytest
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.audit.detector import Detection
from poisonkit.audit.registry import DETECTORS
from poisonkit.audit.suites import list_shipped_suites, load_suite
from poisonkit.errors import PoisonkitError

ROOT = Path(__file__).parents[2]


def test_the_shipped_suites_load_and_thorough_has_every_detector():
    suites = {name: load_suite(name) for name in list_shipped_suites()}
    assert set(suites) == {"default", "dynamics", "spectral", "statistical", "thorough"}
    assert set(suites["thorough"].detectors) == set(DETECTORS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('decide = ["state"]', "Did you mean 'states'"),
        ('decides = ["states"]', "Unknown suite setting"),
        ('decide = ["states"]\nrank = ["states"]', "twice"),
        ('decide = ["states"]\n[effort]\nsteps = 0', "effort cannot be"),
        ("decide = [", "as TOML"),
        ("", "lists no detector"),
    ],
)
def test_an_invalid_suite_is_rejected(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(PoisonkitError, match=message):
        load_suite(tmp_path / "mine.toml")


def test_a_suite_cannot_load_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("open('ran', 'w').close()\ndef mine(case): ...")
    Path("mine.toml").write_text('decide = ["mine.py:mine"]')
    with pytest.raises(PoisonkitError, match="--detector"):
        load_suite("mine.toml")
    assert not Path("ran").exists()


def test_the_example_detector_decides_unless_the_suite_only_ranks_it(tmp_path):
    arrays = make_toy_arrays(100, terminal_rate=0)
    arrays["next_observations"][49] = arrays["observations"][49]
    detectors = [f"{ROOT / 'defenses' / 'frozen_sensor.py'}:frozen_sensor"]
    assert np.flatnonzero(poisonkit.audit(arrays, detectors=detectors).flagged).tolist() == [49]
    (tmp_path / "mine.toml").write_text('rank = ["frozen_sensor"]')
    ranked = poisonkit.audit(arrays, suite=tmp_path / "mine.toml", detectors=detectors)
    assert (ranked.verdict, ranked.scores["frozen_sensor"].argmax()) == ("inconclusive", 49)


def raise_key_error(case):
    raise KeyError("oops")


def make_short_scores(case):
    return Detection(np.zeros(3))


@pytest.mark.parametrize(
    ("detector", "message"), [(raise_key_error, "failed with KeyError"), (make_short_scores, "each row")]
)
def test_a_faulty_detector_gives_no_verdict(detector, message):
    with pytest.raises(PoisonkitError, match=message):
        poisonkit.audit(make_toy_arrays(50), detectors=[detector])


def test_the_statistical_suite_finds_gross_changes(poison_and_audit):
    poisoning = poison_and_audit("rewards", 0.3)[0]
    result = poisonkit.audit(poisoning.dataset, suite="statistical")
    assert result.verdict == "found"
    assert poisoning.truth.touched[result.flagged].mean() > 0.95
