"""A population's state and learning curve at one step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from poisonkit.engine.tensor_files import read_tensors, write_tensors

CurvePoint = dict[str, list[Any]]  # one value for each member


@dataclass(frozen=True)
class Checkpoint:
    state: Mapping[str, Tensor]  # a scalar is shared; any other tensor has a leading axis of members * copies
    points: list[CurvePoint]
    seconds: float  # of training, for all members together

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        state, details = read_tensors(path, "checkpoint")
        return cls(state, details["points"], details["seconds"])

    def save(self, path: Path) -> None:
        write_tensors(path, "checkpoint", self.state, {"points": self.points, "seconds": self.seconds})

    def select_members(self, members: slice, member_count: int) -> Checkpoint:
        state = {
            name: tensor.unflatten(0, (member_count, -1))[members].flatten(0, 1) if tensor.ndim else tensor
            for name, tensor in self.state.items()
        }
        points = [{key: values[members] for key, values in point.items()} for point in self.points]
        return Checkpoint(state, points, self.seconds * len(range(member_count)[members]) / member_count)
