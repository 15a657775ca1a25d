"""The detectors that report the results of `poisonkit.audit.rules`."""

import numpy as np

from poisonkit.audit.detector import Case, Detection, Detector
from poisonkit.audit.findings import Finding, mask_flagged_rows
from poisonkit.audit.kinds import Unchecked, declare_kinds
from poisonkit.audit.rules.pipeline import apply_rules
from poisonkit.audit.steps import depends_on
from poisonkit.text import format_count


def collect_detection(case: Case, rule_name: str) -> Detection:
    """A row scores 1 if an error covers it, and 0 otherwise."""
    outcomes = case.get_result(apply_rules)[rule_name]
    findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
    unchecked = [outcome for outcome in outcomes if isinstance(outcome, Unchecked)]
    flagged = mask_flagged_rows(findings, case.data)
    remark = f"Its errors cover {format_count(flagged.sum(), 'row')}."
    return Detection(flagged.astype(np.float32), remark=remark, findings=findings, unchecked=unchecked)


def _create_detector(rule_name: str, kind: str) -> Detector:
    @depends_on(apply_rules)
    @declare_kinds(kind)
    def detect_rule(case: Case) -> Detection:
        return collect_detection(case, rule_name)

    return detect_rule


detect_ranges = _create_detector("ranges", "out_of_range")
detect_stuck_values = _create_detector("stuck_values", "stuck_value")
detect_copied_columns = _create_detector("copied_columns", "copied_column")
detect_duplicate_episodes = _create_detector("duplicate_episodes", "duplicate_episode")
detect_end_flags = _create_detector("end_flags", "false_boundary")
detect_jumps = _create_detector("jumps", "discontinuity")
