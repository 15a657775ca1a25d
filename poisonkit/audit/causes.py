"""A cause is a group of findings that the report shows as one. Each finding keeps its own repair."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from poisonkit.audit.findings import Finding
from poisonkit.audit.repairs import Transform
from poisonkit.audit.transitions import Transitions
from poisonkit.data.episodes import NO_ROW

MAX_GROUP_COUNT = 3  # for one kind and field; with more sets of columns or more repairs, they become one cause


@dataclass(eq=False)
class Cause:
    findings: list[Finding]  # the first one represents the cause
    row_mask: np.ndarray
    notes: list[str] = field(default_factory=list)  # sentences on the findings that this cause explains

    @classmethod
    def from_findings(cls, findings: Sequence[Finding], data: Transitions) -> Cause:
        """The finding with the most rows comes first, and one on observations before its copy on next observations."""
        row_mask, sort_keys = np.zeros(len(data), bool), {}
        for finding in findings:
            rows = list_affected_rows(finding, data)
            row_mask[rows] = True
            sort_keys[finding] = (finding.field == "next_observations", -len(rows))
        return cls(sorted(findings, key=sort_keys.__getitem__), row_mask)

    @property
    def main_finding(self) -> Finding:
        return self.findings[0]

    @property
    def kind(self) -> str:
        return self.main_finding.kind

    @property
    def row_count(self) -> int:
        return int(np.count_nonzero(self.row_mask))

    @property
    def is_error(self) -> bool:
        return self.main_finding.severity == "error"

    def list_columns(self) -> list[int]:
        """Return the column indices that the findings name in the main finding's field."""
        main_field = get_base_field(self.main_finding)
        named = [item.columns for item in self.findings if get_base_field(item) == main_field]
        return sorted({int(column) for columns in named if columns is not None for column in np.asarray(columns)})

    def format_label(self, data: Transitions) -> str:
        """Return the kind with its location, such as `stuck_value in observations[3]`."""
        field_name, columns = self.main_finding.field, self.list_columns()
        if field_name is None:
            return self.kind
        names = data.schema.get_column_names(field_name)
        location = ", ".join(names[column] for column in columns) if 0 < len(columns) <= 2 else field_name
        return f"{self.kind} in {location}"

    def add_cause(self, other: Cause) -> None:
        self.findings += other.findings
        self.row_mask |= other.row_mask
        self.notes += other.notes


def group_findings(findings: Iterable[Finding], data: Transitions) -> Iterator[Cause]:
    """Yield a cause for each combination of severity, kind, field, columns and repair."""
    groups: dict[tuple, dict[tuple, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for finding in findings:
        is_transform = isinstance(finding.repair, Transform)
        key = finding.severity, finding.kind, get_base_field(finding), is_transform, finding.rows is None
        columns = None if finding.columns is None else frozenset(finding.list_columns(data).tolist())
        groups[key][columns, finding.repair.describe_effect()].append(finding)
    for subgroups in groups.values():
        members = list(subgroups.values())
        if len(members) > MAX_GROUP_COUNT:
            members = [[finding for group in members for finding in group]]
        yield from (Cause.from_findings(group, data) for group in members)


def get_base_field(finding: Finding) -> str | None:
    """Return `finding.field`, with "observations" for both copies of a state."""
    return finding.field and finding.field.removeprefix("next_")


def list_affected_rows(finding: Finding, data: Transitions) -> np.ndarray:
    """Return the rows of `finding` and, if its repair rewrites states, the rows that hold their other copies."""
    rows = finding.list_rows(data)
    if not finding.repair.requires_field or get_base_field(finding) != "observations":
        return rows
    copies = (data.preceding if finding.field == "observations" else data.following)[rows]
    return np.union1d(rows, copies[copies != NO_ROW])
