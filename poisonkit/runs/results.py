"""The result of one run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from poisonkit.evaluate.base import Metrics


class RunResult(msgspec.Struct, frozen=True, kw_only=True):
    algo: str
    sam: float
    sam_on: list[str]
    seed: int
    steps: int
    settings: dict[str, Any]
    data_hash: str
    # The document's other keys: the rest of `Run.record`, and the evaluators' parameters and stored metrics.
    details: dict[str, Any] = {}
    execution: dict[str, Any]
    train_seconds: float
    diverged: bool
    reference_scores: list[float] | None = None
    metrics: Metrics = {}  # of the evaluators that the current command uses
    curve: list[dict[str, Any]]  # each point has `step`, the mean losses, and any metrics
    policy: str | None = None  # the policy's path, which is not stored

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> RunResult:
        details = {key: value for key, value in document.items() if key not in cls.__struct_fields__}
        return msgspec.convert({**document, "details": details}, cls)

    def to_document(self) -> dict[str, Any]:
        return flatten_struct(self, "details", "metrics")


def flatten_struct(struct: msgspec.Struct, *inlined_fields: str) -> dict[str, Any]:
    """Convert `struct` to a dict, with each of `inlined_fields` replaced by its own items. A later key wins."""
    document: dict[str, Any] = {}
    for key, value in msgspec.to_builtins(struct).items():
        document |= value if key in inlined_fields else {key: value}
    return document
