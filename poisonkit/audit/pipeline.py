"""The stages of an audit, in order: load, fit, detect, diagnose. `clean` continues with repair and save."""

from collections.abc import Callable

import numpy as np
import torch

from poisonkit.audit.detector import Case, NotApplicable
from poisonkit.audit.execution import DetectorResult, fit_detector, run_detector
from poisonkit.audit.results import Audit
from poisonkit.audit.suites import Suite
from poisonkit.audit.summary import build_report
from poisonkit.audit.transitions import Transitions
from poisonkit.audit.verdict import diagnose_results
from poisonkit.data.dataset import Dataset
from poisonkit.progress import track_progress


def run_audit(
    dataset: Dataset, suite: Suite, seed: int, device: torch.device, reference: Dataset | None, env: str | None
) -> Audit:
    case = load_case(dataset, suite, seed, device, reference, env)
    with track_progress(f"Auditing {dataset.name}", 2 * len(suite.detectors) + 1) as advance:
        fit_models(case, suite, advance)
        results, skips = run_detectors(case, suite, advance)
        diagnosis = diagnose_results(case, suite, results)
    missing_scores = np.broadcast_to(np.float32(np.nan), len(dataset))
    scores = {name: results[name].scores if name in results else missing_scores for name in suite.detectors}
    report = build_report(dataset, reference, case, suite, results, skips, diagnosis)
    scores["combined"] = diagnosis.combined_scores
    return Audit(
        report, scores, diagnosis.flagged, diagnosis.episode_ranking, diagnosis.findings, diagnosis.causes, case
    )


def load_case(
    dataset: Dataset, suite: Suite, seed: int, device: torch.device, reference: Dataset | None, env: str | None
) -> Case:
    reference_data = None if reference is None else Transitions.from_dataset(reference)
    return Case(
        Transitions.from_dataset(dataset),
        seed,
        device,
        suite.effort,
        reference_data,
        env,
        tuple(suite.configs.values()),
    )


def fit_models(case: Case, suite: Suite, advance: Callable[[int], None]) -> None:
    """Run every step that the detectors of `suite` declare, once. `case` holds the results."""
    for name, detector in suite.detectors.items():
        fit_detector(name, detector, case, suite.configs[name])
        advance(1)


def run_detectors(
    case: Case, suite: Suite, advance: Callable[[int], None]
) -> tuple[dict[str, DetectorResult], dict[str, NotApplicable]]:
    """Return, by detector, the results of those that ran and the exceptions of those that were skipped."""
    results, skips = {}, {}
    for name, detector in suite.detectors.items():
        try:
            results[name] = run_detector(name, detector, case, suite.configs[name])
        except NotApplicable as error:
            skips[name] = error.with_traceback(None)  # the traceback holds arrays
        advance(1)
    return results, skips
