"""The search of `--evade-audit`, against an audit with a known threshold."""

import numpy as np
import pytest

import poisonkit
from poisonkit.api import evasion


def replace_audit(monkeypatch, is_found):
    monkeypatch.setattr(evasion, "_compute_verdict", lambda data, _: "found" if is_found(data) else "nothing found")


def test_the_budget_ends_just_below_the_detection_threshold(data, monkeypatch):
    std = data.get_std("observations")
    replace_audit(monkeypatch, lambda other: np.abs((other.observations - data.observations) / std).max() > 0.1)
    result = poisonkit.generate(data, method="random", evade_audit=True)
    assert [trial["budget"] for trial in result.summary["evasion"]] == pytest.approx([1, 1 / 4, 1 / 16, 1 / 8, 2**-3.5])
    assert result.dataset.manifest["details"]["attack"]["budget"] == pytest.approx(2**-3.5)


def test_the_rate_is_lowered_where_no_budget_bounds_the_change(data, monkeypatch):
    replace_audit(monkeypatch, lambda other: (other.rewards != data.rewards).sum() > 20)
    result = poisonkit.generate(data, method="random", fields="rewards", evade_audit=True)
    assert 14 <= result.truth.touched.sum() <= 20


def test_an_attack_that_never_passes_and_a_failing_source_are_errors(data, monkeypatch):
    replace_audit(monkeypatch, lambda other: other.content_hash != data.content_hash)
    with pytest.raises(poisonkit.PoisonkitError, match="at any rate"):
        poisonkit.generate(data, method="relabel", evade_audit=True)
    replace_audit(monkeypatch, lambda _: True)
    with pytest.raises(poisonkit.PoisonkitError, match="no attack on it can"):
        poisonkit.generate(data, method="relabel", evade_audit=True)


@pytest.mark.parametrize(
    ("method", "settings", "options", "message"),
    [
        ("fault", {"episodes": [1]}, {"evade_audit": True}, "no effect with episodes"),
        ("fault", {"episodes": [1]}, {"rate": 0.5}, "rate and episodes"),
        ("baffle", {"trigger_offset": 2, "trigger_quantile": 0.9}, {}, "trigger_quantile and trigger_offset"),
    ],
)
def test_a_setting_that_another_would_override_is_refused(data, method, settings, options, message):
    with pytest.raises(poisonkit.PoisonkitError, match=message):
        poisonkit.generate(data, method=method, settings=settings, **options)
