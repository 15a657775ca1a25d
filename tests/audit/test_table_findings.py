"""Findings on data with episode ids and timestamps."""

import numpy as np
from fixed_findings import audit_with_findings, clean_with_findings
from toy_data import make_toy_arrays

from poisonkit.audit.detector import Finding
from poisonkit.audit.repairs import InsertBoundary, InvertAffine
from poisonkit.report.findings import print_findings


def test_a_finding_cites_the_ids_of_its_episodes(tmp_path, capsys):
    rows = "".join(f"{1 + row // 5},{row},0.5\n" for row in range(15))
    (tmp_path / "log.csv").write_text("episode,obs,action\n" + rows)
    audit = audit_with_findings(tmp_path / "log.csv", Finding("anomalous_episode", "Other dynamics.", episodes=[1]))
    assert audit.summary["episode_names"] == ["episode=1", "episode=2", "episode=3"]
    print_findings(audit.report)
    assert "episode=2 (1 of 3)" in capsys.readouterr().out


def test_a_transform_explains_no_gap_in_the_timestamps():
    rows = np.arange(200)
    arrays = make_toy_arrays(200, terminal_rate=0) | {"timestamps": rows + 1000.0 * (rows > 20)}
    transform = Finding(
        "column_transform",
        "Doubled.",
        field="observations",
        columns=[0],
        rows=rows[21:50],
        repair=InvertAffine((2,), (0,)),
    )
    gap = Finding("discontinuity", "A gap.", rows=[20], repair=InsertBoundary())
    result = clean_with_findings(arrays, transform, gap)
    assert result.dataset.episodes.lengths.tolist() == [20, 29, 50, 50, 50]  # row 20 stores a false next state


def test_an_inverted_episode_keeps_its_last_row_without_a_next_state():
    arrays = make_toy_arrays(200, terminal_rate=0)
    del arrays["next_observations"]
    expected = arrays["observations"].copy()
    arrays["observations"][50:100, 0] *= 1024
    repair = InvertAffine((1024,), (0,))
    finding = Finding("column_transform", "Scaled.", field="observations", columns=[0], episodes=[1], repair=repair)
    np.testing.assert_array_equal(clean_with_findings(arrays, finding).dataset.observations, expected)
