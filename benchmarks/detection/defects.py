"""Trials with one injected defect each."""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np

from benchmarks.detection.grading import grade_audit, grade_repair, mask_nearby_rows
from benchmarks.detection.trials import Record, Trial
from benchmarks.systems.cases import inject_fault, simulate_system
from poisonkit.attacks.faults.site import InapplicableFaultError
from poisonkit.audit.results import Audit

MIN_RECALL = 0.8
RATES = (0.03, 0.05, 0.1, 0.2)  # of episodes
# By variant, the other kinds that also describe it truly.
ALTERNATIVE_KINDS = {
    "sentinel": ("stuck_value",),
    "offset": ("out_of_range",),
    "constant": ("anomalous_episode",),
    "noise": ("discontinuity",),
    "reward_scale": ("column_transform",),
    "reward_sign": ("column_transform",),
    "reward_offset": ("column_transform", "out_of_range"),
}
# In every episode, these may be a convention of the source, so a warning that flags no row is a correct answer.
CONVENTION_VARIANTS = ("lag", "timeout_as_terminal", "copied_observations")


def list_trials(systems: Sequence[str], kinds: Sequence[str], seeds: Sequence[int]) -> Iterator[Trial]:
    for seed, system, kind in product(seeds, systems, kinds):
        yield (
            {"part": "defects", "data": system, "kind": kind, "seed": seed},
            partial(measure_defect, system, kind, seed),
        )


def measure_defect(system: str, kind: str, seed: int) -> Record:
    source, fault_seed = simulate_system(system, seed), zlib.crc32(f"{system} {kind} {seed}".encode())
    try:
        result = inject_fault(source, kind, fault_seed, rate=np.random.default_rng(fault_seed).choice(RATES))
    except InapplicableFaultError as error:
        return {"skipped": str(error)}
    data, fault, faulty_mask = result.dataset, result.truth.details["fault"], result.truth.touched
    nearby_mask = mask_nearby_rows(data, faulty_mask)
    if kind == "duplicate_episode":  # either copy may be flagged as well
        nearby_mask |= np.isin(data.episodes.row_episodes, fault["episodes"])
    audit, record = grade_audit(data, faulty_mask, nearby_mask, seed)
    return record | {
        "fault": fault,
        "miss": describe_miss(audit, fault, faulty_mask, ALTERNATIVE_KINDS.get(fault["variant"], ())),
        "has_exact_kind": describe_miss(audit, fault, faulty_mask, ()) is None,
        "repair": grade_repair(source, data, audit, nearby_mask, seed),
    }


def describe_miss(audit: Audit, fault: Record, faulty_mask: np.ndarray, alternative_kinds: Sequence[str]) -> str | None:
    """None if a finding of the right kind covers a faulty row, and MIN_RECALL of the faulty rows are flagged."""
    findings = zip(audit.report.findings, audit.causes, strict=True)
    overlapping = {(finding.kind, finding.severity) for finding, cause in findings if cause.row_mask[faulty_mask].any()}
    severities = {severity for kind, severity in overlapping if kind in (fault["kind"], *alternative_kinds)}
    if severities and fault["scope"] == "dataset" and fault["variant"] in CONVENTION_VARIANTS:
        return None
    recall = audit.flagged[faulty_mask].mean()
    if "error" in severities:
        return None if recall >= MIN_RECALL else f"{recall:.0%} of the rows flagged"
    if severities:
        return "only a warning"
    if error_kinds := sorted(kind for kind, severity in overlapping if severity == "error"):
        return f"reported as {' and '.join(error_kinds)}, with {recall:.0%} of the rows"
    return "not found" if fault["kind"] in audit.report.checked else "not found, and reported as unchecked"
