"""The cases of the training benchmark, and the peers that can do equal work in each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from benchmarks.measure import Options, make_noise_dataset
from poisonkit.agents.agent import Agent
from poisonkit.agents.registry import AGENTS
from poisonkit.agents.run import Run

ROW_COUNT = 100_000
# By device type: the work of one call in IQL updates, summed over members, and the minimum steps per call.
CALL_SIZES = {"cpu": (64, 4), "cuda": (1024, 32)}
JAX_ALGOS = {"unifloral": ("iql", "cql", "td3bc", "bc"), "jax_corl": ("iql", "cql", "td3bc")}
D3RLPY_ALGOS = ("iql", "cql", "bcq", "bear", "td3bc", "bc")


@dataclass(frozen=True)
class Case:
    algo: str
    members: int
    variant: str = "default"
    observation_size: int = 17  # Walker2d's sizes
    action_size: int = 6
    sam: float = 0.0  # rho, on V
    compile: bool | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def agent(self) -> Agent[Any]:
        return Run(
            make_noise_dataset(1000, self.observation_size, self.action_size), self.algo, self.overrides, 1, 0
        ).agent

    def count_parameters(self) -> int:
        """The parameter count of one member's trained networks. A network with no layers is a scalar."""
        return sum(
            spec.copies * sum((inputs + 1) * outputs for inputs, outputs in pairwise(spec.sizes)) or 1
            for spec in self.agent.networks().values()
        )

    def list_peers(self) -> list[str]:
        if self.sam or self.compile is False:
            return []
        peers = [peer for peer, algos in JAX_ALGOS.items() if self.algo in algos]
        if self.algo == "cql" and self.agent.config.samples != 1:
            peers.remove("unifloral")  # its sample count is fixed
        if self.algo in D3RLPY_ALGOS and self.members == 1 and not self.overrides:
            peers.append("d3rlpy")
        return peers

    def build_request(self, options: Options) -> dict[str, Any]:
        """The request that is sent to every worker."""
        update_count, min_steps = CALL_SIZES[options.device.type]
        steps_per_call = 2 ** round(math.log2(update_count / (self.agent.cost * self.members)))
        names = "algo", "members", "observation_size", "action_size", "sam", "compile", "overrides"
        return {name: getattr(self, name) for name in names} | {
            "settings": self.agent.config.to_dict(),
            "row_count": ROW_COUNT,
            "steps_per_call": max(min_steps, steps_per_call),
            "device_type": options.device.type,
            "device_index": options.device.index or 0,
        }


CASES = [
    *(Case(algo, members) for algo in AGENTS for members in (1, 8, 32)),
    *(Case("iql", members, "untuned", observation_size=105, action_size=8) for members in (1, 8)),  # Ant's sizes
    *(Case("cql", members, "one-sample", overrides={"samples": 1}) for members in (1, 8)),
    Case("iql", 1, "sam", sam=0.1),
    *(Case("iql", members, "uncompiled", compile=False) for members in (1, 8)),
]


def select_cases(options: Options) -> list[Case]:
    filters = {"algo": options.algos, "members": options.members, "variant": options.variants}
    return [
        case
        for case in CASES
        if all(values is None or getattr(case, name) in values for name, values in filters.items())
    ]
