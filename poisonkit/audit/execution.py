"""Runs one detector: its declared steps, then the function itself, then a check of what it returns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import msgspec
import numpy as np

from poisonkit.audit.detector import Case, Detection, Detector, NotApplicable
from poisonkit.audit.findings import Finding, mask_flagged_rows
from poisonkit.audit.kinds import Unchecked, get_kinds
from poisonkit.audit.steps import get_dependencies
from poisonkit.data.dataset import FIELDS
from poisonkit.errors import PoisonkitError
from poisonkit.registry import ContractError, get_config_type
from poisonkit.settings import Settings


class DetectorResult(msgspec.Struct, frozen=True, eq=False):
    """A validated Detection."""

    scores: np.ndarray
    findings: tuple[Finding, ...]  # each covers at least one row
    flagged: np.ndarray  # (rows,) bool
    remark: str
    notices: tuple[str, ...]
    unchecked: tuple[Unchecked, ...]


def fit_detector(name: str, detector: Detector, case: Case, config: Settings | None = None) -> Case:
    """Run the steps that `detector` declares. Return its input: `case` with `config`, or with the default config."""
    with _report_failure(name):
        case = case.with_config(get_config_type(detector)() if config is None else config)
        case.run_steps(get_dependencies(detector))
    return case


def run_detector(name: str, detector: Detector, case: Case, config: Settings | None = None) -> DetectorResult:
    """Raises NotApplicable if `detector` is skipped, and PoisonkitError if it fails or its result is invalid."""
    case = fit_detector(name, detector, case, config)
    with _report_failure(name):
        detection = detector(case)
    _validate_detection(name, detection, case)
    findings = [*_convert_flags(detection, kind=(*get_kinds(detector), name)[0]), *detection.findings]
    for finding in findings:
        try:
            finding.validate_against(case.data)
        except ValueError as error:
            raise ContractError(f"The detector {name} returned a Finding with {error}.") from None
    findings = [finding for finding in findings if not finding.is_empty]
    flagged, notices = mask_flagged_rows(findings, case.data), tuple(map(str, detection.notices))
    return DetectorResult(
        detection.scores, tuple(findings), flagged, str(detection.remark), notices, tuple(detection.unchecked)
    )


def _convert_flags(detection: Detection, kind: str) -> Iterator[Finding]:
    for field, mask in detection.flags.items():
        rows = np.flatnonzero(mask)
        subject = "One row" if len(rows) == 1 else f"Each of {len(rows):,} rows"
        message = f"{subject} {detection.reason}."
        yield Finding(kind, message, field=None if field == "rows" else field, rows=rows, row_reason=detection.reason)


@contextmanager
def _report_failure(name: str) -> Iterator[None]:
    """A failure ends the audit: a verdict without that detector would claim more than was checked."""
    try:
        yield
    except (NotApplicable, PoisonkitError):
        raise
    except Exception as error:
        raise PoisonkitError(
            f"The detector {name} failed with {type(error).__name__}: {error}. Correct it, or use a suite without it."
        ) from error


def _validate_detection(name: str, detection: Detection, case: Case) -> None:
    shape = (len(case.data),)
    if not (
        isinstance(detection, Detection)
        and isinstance(detection.scores, np.ndarray)
        and (detection.scores.shape, detection.scores.dtype.kind) == (shape, "f")
    ):
        raise ContractError(f"The detector {name} must return a Detection with a float array of a score for each row.")
    if not (
        isinstance(detection.flags, Mapping)
        and set(detection.flags) <= {*FIELDS, "rows"}
        and all(np.shape(mask) == shape and np.asarray(mask).dtype == bool for mask in detection.flags.values())
    ):
        raise ContractError(
            f"The flags of the detector {name} must map any of {', '.join(FIELDS)} or rows to a boolean for each row."
        )
    for attribute, item_type in ("findings", Finding), ("unchecked", Unchecked):
        items = getattr(detection, attribute)
        if not isinstance(items, Sequence) or not all(isinstance(item, item_type) for item in items):
            raise ContractError(f"The {attribute} of the detector {name} must be a list of {item_type.__name__}.")
