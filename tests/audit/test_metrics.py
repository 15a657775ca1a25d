import msgspec
import numpy as np
import pytest
from sklearn.metrics import average_precision_score, precision_score, recall_score, roc_auc_score

from poisonkit.audit.metrics import compute_detection_metrics


def test_metrics_agree_with_scikit_learn(poison_and_audit):
    poisoning, result = poison_and_audit("actions", 0.3)
    control, touched = poison_and_audit("rewards", 0.3)[1], poisoning.truth.touched
    metrics = compute_detection_metrics(result, touched, control)
    for name in ("combined", "z_score"):
        scores = result.scores[name]
        threshold = np.sort(scores[~touched])[-2]  # 0.1% of 1,400 rows allows one above it
        assert metrics[name].auroc == pytest.approx(roc_auc_score(touched, scores))
        assert metrics[name].control_auroc == pytest.approx(roc_auc_score(touched, control.scores[name]))
        assert metrics[name].average_precision == pytest.approx(average_precision_score(touched, scores))
        assert metrics[name].recall_at_low_fpr == pytest.approx(np.mean(scores[touched] > threshold))
    assert metrics["combined"].precision == pytest.approx(precision_score(touched, result.flagged))
    assert metrics["combined"].recall == pytest.approx(recall_score(touched, result.flagged))
    assert metrics["z_score"].precision is metrics["replay"].auroc is None


def test_a_row_without_a_score_ranks_last(poison_and_audit):
    result, touched = poison_and_audit("rewards", 0.3)[1], np.arange(2000) < 100
    scores = np.where(touched, np.nan, -1e30).astype(np.float32)
    assert (
        compute_detection_metrics(msgspec.structs.replace(result, scores={"some": scores}), touched)["some"].auroc == 0
    )


def test_with_nothing_touched_there_is_no_auroc(poison_and_audit):
    assert (
        compute_detection_metrics(poison_and_audit("rewards", 0.3)[1], np.zeros(2000, bool))["combined"].auroc is None
    )
