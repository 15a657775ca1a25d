"""Findings of a plug-in detector, and their repair."""

from pathlib import Path

import numpy as np
import pytest
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.audit.detector import Detection, Finding
from poisonkit.audit.repairs import Impute, InvertAffine, PermuteColumns, Relink, ShiftField
from poisonkit.errors import PoisonkitError


@pytest.fixture
def run_audit(tmp_path):
    (tmp_path / "suite.toml").write_text("effort = {steps = 100, width = 16}")

    def audit_arrays(arrays, *findings):
        def get_fixed_findings(case):
            return Detection(np.zeros(len(case.data)), findings=findings)

        return poisonkit.audit(arrays, suite=tmp_path / "suite.toml", detectors=[get_fixed_findings])

    return audit_arrays


def test_an_episode_finding_flags_and_drops_its_episodes(run_audit):
    arrays = make_toy_arrays(200, terminal_rate=0)  # episodes of 50 rows
    audit = run_audit(arrays, Finding("custom", "has another unit", field="actions", episodes=[1, 3], columns=[1]))
    (finding,) = audit.summary["findings"]
    assert (finding["columns"], finding["episodes"], finding["row_count"]) == (["actions[1]"], [1, 3], 100)
    assert audit.summary["fields"] == {"actions": 100}
    assert audit.summary["worst_rows"][1] == dict(row=51, episode=1, step=1, reason="has custom")
    assert np.flatnonzero(poisonkit.clean(arrays, audit=audit).kept).tolist() == [*range(50), *range(100, 150)]


def test_a_column_finding_flags_every_row(run_audit):
    audit = run_audit(make_toy_arrays(20), Finding("custom", "is constant", field="observations", columns=[0, 2]))
    assert (audit.verdict, audit.flagged.sum()) == ("found", 20)
    assert audit.summary["findings"][0]["columns"] == ["observations[0]", "observations[2]"]


def test_a_warning_flags_and_changes_nothing(run_audit):
    arrays = make_toy_arrays(20)
    audit = run_audit(arrays, Finding("custom", "may be constant", severity="warning"))
    assert (audit.verdict, audit.flagged.sum()) == ("inconclusive", 0)
    assert audit.summary["findings"][0]["repair"] == "change nothing"


def test_an_empty_finding_is_ignored(run_audit):
    audit = run_audit(
        make_toy_arrays(20),
        Finding("custom", "is absent", rows=[]),
        Finding("custom", "is absent", field="actions", columns=[]),
    )
    assert (audit.verdict, audit.findings) == ("inconclusive", {})


@pytest.mark.parametrize("field", ["observations", "next_observations", "actions", "rewards"])
def test_repair_imputes_the_field_of_any_detector(run_audit, field):
    expected, rows = make_toy_arrays(600, terminal_rate=0), np.array([10, 120, 333])
    arrays = {key: values.copy() for key, values in expected.items()}
    arrays[field][rows] += 1
    if field == "observations":
        arrays["next_observations"][rows - 1] += 1
    if field == "next_observations":
        arrays["observations"][rows + 1] += 1
    result = poisonkit.clean(
        arrays, audit=run_audit(arrays, Finding("custom", "is wrong", field=field, rows=rows, repair=Impute()))
    )
    assert result.kept.all()
    for key in ("observations", "next_observations", "actions", "rewards"):
        np.testing.assert_allclose(getattr(result.dataset, key), expected[key], atol=0.15)


@pytest.mark.parametrize(
    "finding",
    [
        Finding("custom", "ends an episode", field="next_observations", rows=[49], repair=Impute()),
        Finding("custom", "has no broken link", rows=[49], repair=Relink()),
    ],
)
def test_a_row_that_its_method_cannot_repair_is_dropped(run_audit, finding):
    arrays = make_toy_arrays(300, terminal_rate=0)
    assert np.flatnonzero(~poisonkit.clean(arrays, audit=run_audit(arrays, finding)).kept).tolist() == [49]


@pytest.mark.parametrize(
    ("finding", "message"),
    [
        (Finding("custom", "x", rows=[20]), "invalid rows; expected a 1-D array of integer indices from 0 to 19"),
        (Finding("custom", "x", rows=[-1]), "invalid rows"),
        (Finding("custom", "x", rows=np.ones(20, bool)), "invalid rows"),
        (Finding("custom", "x", episodes=[1]), "invalid episodes; .* from 0 to 0"),
        (Finding("custom", "x", field="actions", columns=[2]), "invalid columns; .* from 0 to 1"),
        (Finding("custom", "x", rows=[0], episodes=[0]), "both rows and episodes"),
        (Finding("custom", "x", field="actions", repair=InvertAffine((2,), (0,))), "for each of 2 columns"),
        (Finding("custom", "x", field="rewards", repair=InvertAffine((0,), (0,))), "other than 0"),
        (Finding("custom", "x", field="actions", repair=PermuteColumns((1, 1))), "a permutation"),
        (Finding("custom", "x", field="actions", repair=ShiftField(0)), "an integer lag"),
        (Finding("custom", "x", severity="fatal"), "severity='fatal'"),
        (Finding("custom", "x", evidence={"gain": "high"}), "from names to numbers"),
        (Finding("custom", "x", field="state", rows=[0]), "field='state'"),
        (Finding("custom", "x", rows=[0], repair=Impute()), "require one of"),
        (Finding("custom", "x", rows=[0], repair="fix"), "repair='fix'"),
        ("x", "must be a list of Finding"),
    ],
)
def test_an_invalid_finding_is_rejected(run_audit, finding, message):
    with pytest.raises(PoisonkitError, match=f"detector get_fixed_findings .*{message}"):
        run_audit(make_toy_arrays(20, terminal_rate=0), finding)


def test_the_documented_detector_flags_the_scaled_episode(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "audit.md").read_text(encoding="utf-8")
    (tmp_path / "example.py").write_text(
        page.partition("## Your own detector")[2].split("```")[3].removeprefix("python")
    )
    arrays = make_toy_arrays(150, terminal_rate=0)
    arrays["rewards"][50:100] *= 1000
    audit = poisonkit.audit(arrays, detectors=f"{tmp_path / 'example.py'}:detect_reward_scale")
    assert np.flatnonzero(audit.flagged).tolist() == list(range(50, 100))
