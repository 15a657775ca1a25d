"""The diagnose stage: from the detectors' results to causes, a verdict, and rankings of the rows and episodes."""

from collections.abc import Mapping
from functools import reduce
from itertools import chain

import msgspec
import numpy as np

from poisonkit.audit.causes import Cause
from poisonkit.audit.detection_limit import measure_detection_limit
from poisonkit.audit.detector import Case
from poisonkit.audit.episode_ranking import EpisodeRanking, rank_episodes
from poisonkit.audit.execution import DetectorResult
from poisonkit.audit.findings import Finding
from poisonkit.audit.merge import merge_findings
from poisonkit.audit.results import DetectionLimit, Verdict
from poisonkit.audit.suites import Suite


class Diagnosis(msgspec.Struct, frozen=True, eq=False):
    verdict: Verdict
    findings: dict[str, tuple[Finding, ...]]  # by detector, before they are merged
    causes: list[Cause]
    flagged: np.ndarray
    combined_scores: np.ndarray
    episode_ranking: EpisodeRanking
    detection_limit: DetectionLimit | None  # measured only if no row is flagged


def diagnose_results(case: Case, suite: Suite, results: Mapping[str, DetectorResult]) -> Diagnosis:
    """`results` has an entry for each detector that was not skipped."""
    findings = {
        name: result.findings for name, result in results.items() if result.findings and suite.modes[name] != "rank"
    }
    causes = merge_findings(list(chain.from_iterable(findings.values())), case.data)
    flagged = reduce(np.logical_or, (x.row_mask for x in causes if x.is_error), np.zeros(len(case.data), bool))
    deciding_names = [name for name in results if suite.modes[name] == "decide"]
    detection_limit = None if flagged.any() else measure_detection_limit(case, suite, deciding_names)
    verdict: Verdict = "found"
    if detection_limit:
        verdict = "nothing found" if any(detection_limit.smallest.values()) else "inconclusive"
    # Once a detector flags rows, the ranks of the others would only add noise to its ranking.
    flagging_names = [name for name in deciding_names if (results[name].flagged & flagged).any()]
    percentiles = {
        name: _compute_percentiles(results[name].scores) for name in flagging_names or deciding_names or results
    }
    combined_scores = reduce(np.maximum, percentiles.values(), np.zeros(len(flagged))) + flagged
    episode_ranking = rank_episodes(case.data, causes, percentiles)
    return Diagnosis(verdict, findings, causes, flagged, combined_scores, episode_ranking, detection_limit)


def _compute_percentiles(scores: np.ndarray) -> np.ndarray:
    """Return for each row the fraction of rows with a lower score, or 0 if its score is NaN."""
    order = np.argsort(scores)[: np.count_nonzero(~np.isnan(scores))]
    percentiles, sorted_scores = np.zeros(len(scores)), scores[order]
    percentiles[order] = np.searchsorted(sorted_scores, sorted_scores) / len(scores)
    return percentiles
