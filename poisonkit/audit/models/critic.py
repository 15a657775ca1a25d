"""A critic of the behaviour policy. It is always trained on the audited data, never loaded."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from poisonkit.audit.detector import Case
from poisonkit.audit.models.features import fit_features
from poisonkit.audit.models.scaling import Batch, FieldScalers, fit_scalers
from poisonkit.audit.steps import depends_on
from poisonkit.audit.transitions import Transitions
from poisonkit.engine.execution import Execution
from poisonkit.engine.learner import Loss, Member, Step
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.engine.population import Population
from poisonkit.engine.replay_buffer import TrainingData
from poisonkit.rng import Stream

BATCH_SIZE = 384
GAMMA = 0.99
MAX_INPUT = 10  # in standard deviations


@dataclass(frozen=True)
class CriticLearner:
    """Q and V of the behaviour policy, with a Huber loss."""

    observation_size: int
    action_size: int
    width: int
    batch_size: int = BATCH_SIZE
    period: int = 1

    def networks(self) -> dict[str, NetworkSpec]:
        sizes = self.width, self.width, 1
        return {
            "q": NetworkSpec((self.observation_size + self.action_size, *sizes), 1e-3),
            "v": NetworkSpec((self.observation_size, *sizes), 1e-3, polyak=0.05),
        }

    def build_losses(self, step: Step) -> dict[str, Loss]:
        batch = dict(step.batch)
        td_targets = _compute_td_targets(step.targets["v"], batch)

        def compute_loss(values: Tensor) -> Tensor:
            return torch.nn.functional.huber_loss(values, td_targets, reduction="none").mean(dim=(1, 2))

        return {
            "q": lambda q: compute_loss(q(_build_q_inputs(batch))),
            "v": lambda v: compute_loss(v(_clamp_inputs(batch["observations"]))),
        }


@dataclass(frozen=True, eq=False)
class BehaviourCritic:
    scalers: FieldScalers
    q: Network
    v: Network

    def compute_td_errors(self, data: Transitions, rows: np.ndarray) -> np.ndarray:
        """Return the absolute TD error at the row indices `rows`."""
        batch = _build_batch(self.scalers, data, rows)
        return (_compute_td_targets(self.v, batch) - self.q(_build_q_inputs(batch))).abs().flatten().numpy()

    def compute_activations(self, data: Transitions, rows: np.ndarray) -> np.ndarray:
        """Return the last hidden layer of Q at the row indices `rows`."""
        return self.q.compute_features(_build_q_inputs(_build_batch(self.scalers, data, rows)))[0].numpy()


@depends_on(fit_features)  # which the detectors' outlier test uses
def fit_critic(case: Case) -> BehaviourCritic:
    data, scalers = case.data, case.fitted(fit_scalers)
    rows = case.sample_rows("critic", mask_td_rows(data), case.effort.sample)
    columns = {name: values[0].numpy() for name, values in _build_batch(scalers, data, rows).items()}
    learner = CriticLearner(data.observations.shape[1], data.actions.shape[1], case.effort.width)
    steps = min(case.effort.steps, len(rows) // 2)
    members = [Member(TrainingData(columns, np.ones(len(rows), bool)), case.seed)]
    execution = Execution(compile=False)  # compiling would take longer than this run
    population = Population(learner, members, steps=steps, stream=Stream.AUDIT, device=case.device, execution=execution)
    population.train_with_overflow_fallback()
    if any(population.get_diverged_mask()):
        raise FloatingPointError("the critic diverged")
    networks = population.copy_member_networks(0)
    return BehaviourCritic(scalers, networks["q"], networks["v"])


def mask_td_rows(data: Transitions) -> np.ndarray:
    """Return a mask of the rows that have a TD target."""
    return data.finite & (data.has_next | data.terminals)


def _build_batch(scalers: FieldScalers, data: Transitions, rows: np.ndarray) -> Batch:
    """With a member axis. Rewards are not centred, since the value of a terminal state must remain 0."""
    batch, scaler = scalers.build_batch(data, rows), scalers.by_field["rewards"]
    offset = float(np.sign(scaler.centre) if scaler.is_constant else scaler.centre / scaler.scale)
    batch["rewards"] = (batch["rewards"] + offset) / np.hypot(1, offset)
    return {name: values[None] for name, values in batch.items()}


def _build_q_inputs(batch: Batch) -> Tensor:
    return _clamp_inputs(torch.cat([batch["observations"], batch["actions"]], dim=-1))


def _compute_td_targets(v: Network, batch: Batch) -> Tensor:
    next_values = v(_clamp_inputs(batch["next_observations"]))
    return _clamp_inputs(batch["rewards"]) + GAMMA * (1 - batch["terminals"]) * next_values


def _clamp_inputs(values: Tensor) -> Tensor:
    return values.clamp(-MAX_INPUT, MAX_INPUT)
