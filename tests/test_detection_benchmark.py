"""The detection benchmark's grading, against values worked by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
from toy_data import make_toy_arrays

import poisonkit
from benchmarks.detection import tables
from benchmarks.detection.defects import describe_miss
from benchmarks.detection.grading import compute_error_removed, grade_flags, mask_nearby_rows
from benchmarks.detection.trials import read_records, run_trials

DATA = poisonkit.load(make_toy_arrays(40, horizon=10, terminal_rate=0))


def create_mask(rows):
    return np.isin(np.arange(40), rows)


def test_flags_near_a_fault_or_in_a_mostly_faulty_episode_are_not_false():
    faulty = create_mask([5, *range(20, 25)])
    nearby = mask_nearby_rows(DATA, faulty)
    assert np.array_equal(nearby, create_mask([*range(3, 8), *range(18, 30)]))
    grades = grade_flags(faulty * 1.0, create_mask([5, 7, 8, 20, 21, 29]), faulty, nearby)
    assert grades == {"recall": 0.5, "precision": 0.5, "false_fraction": 1 / 40, "auroc": 1}


def test_a_dropped_row_keeps_its_error():
    faulty = DATA.replace(rewards=DATA.rewards + 2 * create_mask([3, 9]))
    repaired = DATA.replace(rewards=DATA.rewards + create_mask([3])).select_rows(~create_mask([9]))
    assert compute_error_removed(DATA, faulty, repaired, np.delete(np.arange(40), 9)) == pytest.approx(1 - 5 / 8)


@pytest.mark.parametrize(
    ("kind", "severity", "rows", "scope", "expected"),
    [
        ("misalignment", "error", range(8), "episode", None),
        ("misalignment", "error", range(7), "episode", "70% of the rows flagged"),
        ("misalignment", "error", range(20, 30), "episode", "not found"),
        ("misalignment", "warning", range(10), "episode", "only a warning"),
        ("misalignment", "warning", range(10), "dataset", None),
        ("perturbation", "error", range(10), "episode", "reported as perturbation, with 100% of the rows"),
    ],
)
def test_a_defect_is_found_only_with_its_kind_and_its_rows(kind, severity, rows, scope, expected):
    audit = SimpleNamespace(
        report=SimpleNamespace(findings=[SimpleNamespace(kind=kind, severity=severity)], checked=["misalignment"]),
        causes=[SimpleNamespace(row_mask=create_mask(rows))],
        flagged=create_mask(rows) & (severity == "error"),
    )
    fault = {"kind": "misalignment", "variant": "lag", "scope": scope}
    assert describe_miss(audit, fault, create_mask(range(10)), ()) == expected


def test_trials_run_once_and_a_failed_trial_is_a_miss(tmp_path):
    path, trial = tmp_path / "records.jsonl", {"part": "defects", "data": "crane", "kind": "stuck_value"}
    for _ in range(2):
        run_trials(
            [(trial | {"seed": 0}, lambda: {"verdict": "found", "miss": None}), (trial | {"seed": 1}, lambda: 1 / 0)],
            path,
        )
    assert len(read_records(path)) == 2
    page = tmp_path / "page.md"
    page.write_text("<!-- kinds -->\nold\n<!-- end -->\n<!-- timing -->\nkept\n<!-- end -->\n")
    tables.replace_tables(page, tables.render_tables(read_records(path)))
    assert "| all | 1 of 2, 50% [9, 91] |" in page.read_text()
    assert "old" not in page.read_text() and "kept" in page.read_text()
