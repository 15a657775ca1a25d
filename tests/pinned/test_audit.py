"""Scores, flags and repairs for fixed seeds."""

import numpy as np
import pytest
from toy_data import make_toy_dataset

import poisonkit

SUITE = """
facts = ["non_finite", "broken_links"]
decide = ["states", "actions", "rewards"]
rank = ["z_score", "transition_mahalanobis", "isolation_forest", "neighbours", "td_residual"]
effort = {steps = 100, width = 16}
"""
MEDIAN_SCORES = {
    "z_score": 1.5549,
    "transition_mahalanobis": 3.2222,
    "isolation_forest": 0.7818,
    "neighbours": 0.8618,
    "td_residual": 0.1353,
}


@pytest.fixture(scope="module")
def suite_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("suite") / "small.toml"
    path.write_text(SUITE)
    return path


def test_scores_flags_and_repair_of_poisoned_data(suite_path):
    source = make_toy_dataset(1000)
    poisoned = poisonkit.generate(source, method="random", fields="observations,actions,rewards", rate=0.1).dataset
    audit = poisonkit.audit(poisoned, suite=suite_path)
    medians = {name: np.nanmedian(audit.scores[name]) for name in MEDIAN_SCORES}
    assert medians == pytest.approx(MEDIAN_SCORES, rel=0.02)
    flagged_counts = {"observations": 134, "next_observations": 126, "actions": 56, "rewards": 78}
    assert audit.summary["fields"] == pytest.approx(flagged_counts, rel=0.1)

    result = poisonkit.clean(poisoned, audit=audit)
    imputed_counts = {"observations": 96, "next_observations": 92, "actions": 87, "rewards": 102}
    assert result.summary["mended"] == pytest.approx(imputed_counts, rel=0.1)
    assert result.summary["rows_dropped"] == pytest.approx(31, abs=8)
    error = np.abs(result.dataset.observations - source.observations[result.kept]).mean()
    assert error == pytest.approx(0.001458, rel=0.25)


def test_summary_of_clean_data(suite_path):
    summary = poisonkit.audit(make_toy_dataset(1000), suite=suite_path).summary
    assert summary["sensitivity"] == {"rate": 0.1, "smallest": {"observations": 0.3, "actions": 1.0, "rewards": 0.03}}
    assert " ".join(summary) == (
        "verdict findings checked unchecked seed reference sensitivity source note content_hash suite episode_count "
        "episode_names rows rows_flagged share_flagged fields detectors episodes worst_rows notices "
        "blind_spots manifest"
    )
