"""Runs of one algorithm as a population, and the policies that come out of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from poisonkit.agents.loss_validation import validate_losses
from poisonkit.agents.policy import Policy
from poisonkit.agents.run import Run
from poisonkit.agents.scaling import compute_input_scaling
from poisonkit.agents.training_data import build_training_rows
from poisonkit.code_hash import is_builtin
from poisonkit.engine.execution import Execution
from poisonkit.engine.learner import Member
from poisonkit.engine.population import Population
from poisonkit.rng import Stream


class Training:
    def __init__(self, runs: Sequence[Run], stream: Stream, device: torch.device, execution: Execution) -> None:
        self.runs = runs
        first = runs[0]
        datasets = dict.fromkeys(run.dataset for run in runs)
        self._scaling = {dataset: compute_input_scaling(first.agent, dataset) for dataset in datasets}
        rows = {dataset: build_training_rows(first.agent, dataset, self._scaling[dataset]) for dataset in datasets}
        members = []
        for run in runs:
            settings = {name: getattr(run.agent.config, name) for name in run.agent.member_settings}
            constants = self._scaling[run.dataset].get_member_constants() | settings
            members.append(Member(rows[run.dataset], run.seed, run.sam, constants))
        if not is_builtin(type(first.agent)):
            validate_losses(first.agent, members[0])
        self.population = Population(
            first.agent,
            members,
            steps=first.steps,
            stream=stream,
            device=device,
            execution=first.agent.resolve_execution(execution, device.type, first.steps, len(runs)),
            sam_on=first.sam_on,
        )

    @property
    def execution_record(self) -> dict[str, Any]:
        """What must be equal, besides the machine, for a run to give equal bits."""
        population = self.population
        record = {"device": population.device.type, "members": population.size, "torch": str(torch.__version__)}
        record |= {"threads": torch.get_num_threads(), "backend": population.backend_name}
        return record | population.execution.to_dict()

    def build_policies(self) -> list[Policy | None]:
        """Each run's policy as it is now; None for a member that has diverged."""
        return [
            None if has_diverged else self._build_policy(member)
            for member, has_diverged in enumerate(self.population.get_diverged_mask())
        ]

    def _build_policy(self, member: int) -> Policy:
        run, population = self.runs[member], self.population
        arrays = self._scaling[run.dataset].get_policy_arrays()
        scaling = {name: torch.from_numpy(values) for name, values in arrays.items()}
        record = {
            "source": run.dataset.name,
            "note": run.dataset.note,
            **run.record,
            "execution": self.execution_record,
        }
        return Policy(run.agent, population.copy_member_networks(member), scaling, record)


def measure_member_bytes(run: Run, device: torch.device) -> int:
    """The memory that each member like `run` needs on the GPU `device`, apart from its data."""
    return Training([run], Stream.VICTIM, device, Execution()).population.measure_member_bytes()
