"""The interface between the engine and a model that it trains."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from poisonkit.engine.counter_rng import CounterRng
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.engine.replay_buffer import TrainingData

# One value for each member. It is called with the network that it trains, which `Step.networks` holds too. A loss that
# SAM works on must use that argument, since SAM calls it again with perturbed weights.
Loss = Callable[[Network], Tensor]


@dataclass(frozen=True, eq=False)
class Member:
    rows: TrainingData
    seed: int
    sam_rho: float = 0.0
    constants: Mapping[str, object] = field(default_factory=dict)  # numbers or vectors that differ between members


@dataclass(frozen=True)
class Step:
    """The inputs of one update. All tensors but `number` have a leading member axis."""

    networks: Mapping[str, Network]
    targets: Mapping[str, Network]
    batch: Mapping[str, Tensor]
    constants: Mapping[str, Tensor]  # (members, 1) for a number, (members, 1, width) for a vector
    rng: CounterRng
    number: Tensor  # updates made so far
    total: Tensor  # updates in the whole run
    phase: int  # `number` modulo the learner's period


class Learner(Protocol):
    @property
    def batch_size(self) -> int: ...

    @property
    def period(self) -> int:
        """Updates repeat in a cycle of this length. Targets move at its last phase."""

    def networks(self) -> dict[str, NetworkSpec]: ...

    def build_losses(self, step: Step) -> dict[str, Loss]:
        """Return the loss functions by network name. An omitted network is not updated at this phase."""
