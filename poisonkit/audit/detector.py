"""The detector interface: a function from a `Case` to a `Detection`."""

from __future__ import annotations

import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
import torch

from poisonkit.audit.findings import Finding
from poisonkit.audit.kinds import Unchecked, declare_kinds
from poisonkit.audit.steps import Step, depends_on, get_dependencies
from poisonkit.audit.transitions import Transitions, sample_rows
from poisonkit.rng import Stream
from poisonkit.settings import Count, Settings

__all__ = [
    "MIN_ROW_COUNT",
    "Case",
    "Detection",
    "Detector",
    "Finding",
    "ModelConfig",
    "NotApplicable",
    "NotNeeded",
    "Unchecked",
    "declare_kinds",
    "depends_on",
]

ResultT = TypeVar("ResultT")
MIN_ROW_COUNT = 200  # for fitting any model


class NotApplicable(Exception):
    """Raised by a detector, or a step that it uses, to be skipped. The report shows the message."""


class NotNeeded(NotApplicable):
    """Skips a detector that is optional, so that its kinds still count as checked by the others."""


class ModelConfig(Settings, frozen=True):
    """The `effort` table of a suite: the size of the shared networks."""

    steps: Count = 1200  # at most; small datasets get fewer
    width: Count = 64
    sample: Annotated[int, msgspec.Meta(ge=1000)] = 200_000  # rows that a network is fitted on
    cross_fit_below: Count = 50_000  # with fewer rows, each is scored by a network that did not train on it


@dataclass(frozen=True, eq=False)
class Case:
    """A detector's input: the audited data, the user's options, and the results of the fit stage."""

    data: Transitions
    seed: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    effort: ModelConfig = field(default_factory=ModelConfig)
    reference: Transitions | None = None
    env: str | None = None
    suite_configs: tuple[Settings, ...] = ()  # of every detector in the suite
    config: Any = None  # an instance of the running detector's or step's `config_type`
    original: Case | None = None  # the audited data, if `data` is a copy with injected perturbations
    _results: dict[tuple[Step, str], Any] = field(default_factory=dict, init=False, repr=False)

    def fitted(self, fit: Callable[[Case], ResultT]) -> ResultT:
        """Return `fit` of the audited data, also on an injected copy. If the fit stage has not run it, it runs now."""
        self.run_steps([fit])
        return self.get_result(fit)

    def get_result(self, step: Callable[[Case], ResultT]) -> ResultT:
        """Return the result of a step that has run, or raise its NotApplicable."""
        case = self._get_step_case(step)
        if (key := (step, repr(case.config))) not in case._results:
            raise LookupError(f"the step {step.__name__} has not run; list it in @depends_on")
        if isinstance(result := case._results[key], NotApplicable):
            raise type(result)(*result.args)
        return result

    def run_steps(self, steps: Iterable[Step]) -> None:
        """Run those of `steps` that have not run, each after its dependencies."""
        for step in steps:
            case = self._get_step_case(step)
            if (key := (step, repr(case.config))) not in case._results:
                case.run_steps(get_dependencies(step))
                try:
                    case._results[key] = step(case)
                except NotApplicable as error:
                    case._results[key] = type(error)(*error.args)  # without the traceback, which holds arrays

    def create_rng(self, purpose: str) -> np.random.Generator:
        """The generator depends only on `seed` and `purpose`, so not on which other detectors run."""
        return Stream.AUDIT.create_generator(self.seed, zlib.crc32(purpose.encode()))

    def sample_rows(self, purpose: str, row_mask: np.ndarray, max_count: int) -> np.ndarray:
        """Return at most `max_count` sorted indices from `row_mask`. Raises NotApplicable below MIN_ROW_COUNT rows."""
        if row_mask.sum() < MIN_ROW_COUNT:
            raise NotApplicable(f"it needs {MIN_ROW_COUNT} usable rows, and there are {row_mask.sum()}")
        return sample_rows(row_mask, max_count, self.create_rng(purpose))

    def with_config(self, config: Any) -> Case:
        """Return a Case that shares the results of this one."""
        case = copy.copy(self)
        vars(case)["config"] = config
        return case

    def with_injected_data(self, data: Transitions) -> Case:
        return dataclasses.replace(self, data=data, original=self.original or self)

    def _get_step_case(self, step: Step) -> Case:
        """Return the Case that `step` runs on, with the config that it receives."""
        case = self if getattr(step, "is_search", False) else self.original or self
        if config_type := getattr(step, "config_type", None):
            matches = [config for config in (self.config, *self.suite_configs) if type(config) is config_type]
            return case.with_config(matches[0] if matches else config_type())
        # A declared step is shared between detectors, so it must not depend on the config of its caller.
        return case.with_config(None if hasattr(step, "dependencies") else self.config)


@dataclass(frozen=True, eq=False)
class Detection:
    """A detector's result."""

    scores: np.ndarray  # one for each row; higher is more anomalous, NaN where the detector does not apply
    # Row masks by field, or under "rows" if it is unknown. Each stands for a Finding whose rows are dropped.
    flags: Mapping[str, np.ndarray] = field(default_factory=dict)
    reason: str = "is an outlier"  # completes "This row ..."
    remark: str = ""  # the evidence, in one sentence
    notices: tuple[str, ...] = ()  # reported, with no effect on the verdict
    findings: Sequence[Finding] = ()
    unchecked: Sequence[Unchecked] = ()  # exceptions to the kinds in @declare_kinds


Detector = Callable[[Case], Detection]
