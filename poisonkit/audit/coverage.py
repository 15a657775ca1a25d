"""Which kinds of defect an audit checked, and why it did not check the others."""

from collections.abc import Iterator, Mapping

from poisonkit.audit.detector import NotApplicable, NotNeeded
from poisonkit.audit.execution import DetectorResult
from poisonkit.audit.kinds import KINDS, Unchecked, get_kinds
from poisonkit.audit.results import DetectionLimit
from poisonkit.audit.suites import Suite
from poisonkit.audit.transitions import Transitions

SINGLE_EPISODE_REASON = "there is one episode, so its stretches could only be compared with each other"


def compute_coverage(
    data: Transitions,
    suite: Suite,
    results: Mapping[str, DetectorResult],
    skips: Mapping[str, NotApplicable],
    detection_limit: DetectionLimit | None,
) -> tuple[list[str], list[Unchecked]]:
    """Return the checked kinds, and the gaps. A kind is in both if its only gaps are in single fields."""
    kinds = {name: get_kinds(detector) for name, detector in suite.detectors.items() if suite.modes[name] != "rank"}
    covered = {kind for name in kinds if name in results for kind in kinds[name]}
    gaps = [gap for name in kinds if name in results for gap in results[name].unchecked]
    for name in (name for name in kinds if name in skips):
        is_optional = isinstance(skips[name], NotNeeded)
        gaps += [Unchecked(kind, str(skips[name])) for kind in kinds[name] if not (is_optional and kind in covered)]
    declared = {kind for detector_kinds in kinds.values() for kind in detector_kinds}
    gaps += [Unchecked(kind, "the suite has no detector for that") for kind in KINDS if kind not in declared]
    if detection_limit:
        gaps += _list_undetected_fields(detection_limit)
    if len(data.episodes) == 1 and data.in_order:
        gaps += [Unchecked(kind, SINGLE_EPISODE_REASON) for kind in ("column_transform", "anomalous_episode")]
    if "rewards" not in data.schema.fields:
        gaps = [
            Unchecked("reward_mismatch", "the data has no rewards"),
            *(gap for gap in gaps if gap.field != "rewards"),
        ]

    first_gaps = {(gap.kind, gap.field): gap for gap in reversed(gaps)}
    all_kinds = list(dict.fromkeys([*KINDS, *sorted(declared), *(gap.kind for gap in gaps)]))
    unchecked = [gap for gap in first_gaps.values() if not gap.field or (gap.kind, None) not in first_gaps]
    checked = [kind for kind in all_kinds if kind in covered and (kind, None) not in first_gaps]
    return checked, sorted(unchecked, key=lambda gap: (all_kinds.index(gap.kind), gap.field or ""))


def _list_undetected_fields(detection_limit: DetectionLimit) -> Iterator[Unchecked]:
    for field, norm in detection_limit.smallest.items():
        if norm is None:
            yield Unchecked("perturbation", "the changes injected into a copy of the data were not detected", field)
