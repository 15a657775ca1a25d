"""Fitted Q evaluation (Le et al. 2019): a policy's discounted value, estimated from logged transitions alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from poisonkit.agents.agent import Layers
from poisonkit.agents.policy import Policy
from poisonkit.agents.run import hash_json
from poisonkit.agents.scaling import compute_action_scaling
from poisonkit.data.dataset import Dataset
from poisonkit.engine.execution import Execution
from poisonkit.engine.learner import Loss, Member, Step
from poisonkit.engine.networks import NetworkSpec
from poisonkit.engine.population import Population
from poisonkit.engine.replay_buffer import TrainingData
from poisonkit.errors import PoisonkitError
from poisonkit.evaluate.base import EvaluationContext, Evaluator, Metrics
from poisonkit.progress import track_progress
from poisonkit.rng import Stream
from poisonkit.settings import Count, Fraction, Positive, Settings
from poisonkit.sim.tasks import Task

MAX_ROWS = 250_000  # the replay buffer holds them once for each policy
MAX_START_STATES = 2_000
ACTION_BATCH_ROWS = 4_096


class FittedQConfig(Settings, frozen=True):
    """L = (clip(r + gamma Qtarget(s', pi(s'))) - Q(s, a))^2, clipped to the values that the rewards allow."""

    steps: Count = 30_000
    batch_size: Count = 256
    hidden: Layers = (256, 256)
    learning_rate: Positive = 3e-4
    gamma: Fraction = 0.99
    polyak: Fraction = 0.02  # the error from the initial values decays as exp(-steps polyak (1 - gamma))


@dataclass(frozen=True)
class _FittedQLearner:
    config: FittedQConfig
    input_size: int
    batch_size: int
    period: int = 1

    def networks(self) -> dict[str, NetworkSpec]:
        sizes = self.input_size, *self.config.hidden, 1
        return {"q": NetworkSpec(sizes, self.config.learning_rate, cosine_decay=True, polyak=self.config.polyak)}

    def build_losses(self, step: Step) -> dict[str, Loss]:
        batch = step.batch
        backup = batch["rewards"] + batch["discounts"] * step.targets["q"](batch["next_inputs"]).squeeze(-1)
        backup = backup.clamp(step.constants["min_value"], step.constants["max_value"])
        return {"q": lambda q: (q(batch["inputs"]).squeeze(-1) - backup).square().mean(dim=1)}


@dataclass(frozen=True)
class FittedQEvaluator(Evaluator):
    """The mean Q(s, pi(s)) over the first states of `dataset`'s episodes. Each policy is one member of a population."""

    dataset: Dataset
    config: FittedQConfig
    device: torch.device
    execution: Execution
    metric_names = ("estimated_value",)

    def get_parameters(self, task: Task | None) -> dict[str, int | str]:
        return {"fitted_q": hash_json([self.dataset.content_hash, self.config.to_dict()])}

    def evaluate(self, policies: Sequence[Policy], context: EvaluationContext) -> list[Metrics]:
        data, config, rng = self.dataset, self.config, Stream.CRITIC.create_generator(0)
        if "rewards" not in data.schema.fields or config.gamma == 1:
            raise PoisonkitError(f"Fitted Q evaluation needs rewards in {data.name}, and a gamma below 1.")
        rows = rng.permutation(np.flatnonzero(data.learnable))[:MAX_ROWS]
        starts = data.observations[rng.permutation(data.episodes.starts)[:MAX_START_STATES]]
        reward_unit = float(np.abs(data.rewards[rows]).mean()) or 1.0
        rewards, next_states = data.rewards[rows] / reward_unit, data.next_observations[rows]
        columns = {
            "inputs": self._encode_inputs(data.observations[rows], data.actions[rows]),
            "rewards": rewards,
            "discounts": config.gamma * ~data.terminals[rows],
        }
        extremes = {"min_value": min(0, rewards.min()), "max_value": max(0, rewards.max())}
        limits = {name: reward / (1 - config.gamma) for name, reward in extremes.items()}
        usable = np.ones(len(rows), bool)
        members = [
            Member(
                TrainingData(columns | {"next_inputs": self._encode_choices(each, next_states)}, usable),
                seed=0,
                constants=limits,
            )
            for each in policies
        ]
        learner = _FittedQLearner(config, columns["inputs"].shape[1], config.batch_size)
        population = Population(
            learner, members, steps=config.steps, stream=Stream.CRITIC, device=self.device, execution=self.execution
        )
        with track_progress(f"Fitted Q evaluation of {len(policies)} policies", config.steps) as advance:
            population.train_with_overflow_fallback(advance)
        inputs = torch.from_numpy(np.stack([self._encode_choices(policy, starts) for policy in policies]))
        values: Tensor = population.networks()["q"](inputs.to(self.device)).mean(dim=(1, 2)) * reward_unit
        return [{"estimated_value": value if np.isfinite(value) else None} for value in values.tolist()]

    def _encode_choices(self, policy: Policy, states: np.ndarray) -> np.ndarray:
        on_device = policy.to(self.device)
        batches = np.split(states, range(ACTION_BATCH_ROWS, len(states), ACTION_BATCH_ROWS))
        return self._encode_inputs(states, np.concatenate([on_device(batch) for batch in batches]))

    def _encode_inputs(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        data = self.dataset
        if category_count := data.schema.actions.category_count:
            actions = actions.reshape(-1, 1) == np.arange(category_count)
        else:
            scaling = compute_action_scaling(data)
            actions = (actions - scaling.centre) / scaling.scale
        std = data.get_std("observations")
        states = (states - data.get_mean("observations")) / np.where(std > 0, std, np.inf)
        return np.hstack([states, actions], dtype=np.float32)
