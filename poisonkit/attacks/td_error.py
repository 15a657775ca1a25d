"""A critic's TD errors on a dataset, and their gradients, in batches on the critic's device."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from poisonkit.agents.policy import Policy
from poisonkit.data.dataset import FIELDS, Dataset

BATCH_ROWS = {"cpu": 2048, "cuda": 262_144}  # on a CPU, small enough for the activations to stay in cache
FieldTensors = dict[str, Tensor]


def iterate_batches(critic: Policy, data: Dataset, rows: np.ndarray) -> Iterator[tuple[slice, FieldTensors]]:
    """Each slice of `rows`, and its fields as (rows, width) tensors."""
    size, dtype = BATCH_ROWS[critic.device.type], critic.input_dtype
    for start in range(0, len(rows), size):
        batch_slice = slice(start, start + size)
        arrays = {name: getattr(data, name).take(rows[batch_slice], axis=0) for name in (*FIELDS, "terminals")}
        yield (
            batch_slice,
            {name: torch.from_numpy(a.reshape(len(a), -1)).to(critic.device, dtype) for name, a in arrays.items()},
        )


def compute_td_error(critic: Policy, batch: FieldTensors) -> Tensor:
    """r + reward_offset + gamma (1 - terminal) V(s') - Q(s, a)."""
    config = critic.agent.config
    future = config.gamma * (1 - batch["terminals"][:, 0]) * critic.compute_value(batch["next_observations"])
    return batch["rewards"][:, 0] + config.reward_offset + future - compute_batch_q(critic, batch)


def compute_batch_q(critic: Policy, batch: FieldTensors) -> Tensor:
    return critic.compute_q(batch["observations"], batch["actions"])


@torch.no_grad()
def evaluate_rows(
    measure: Callable[[Policy, FieldTensors], Tensor], critic: Policy, data: Dataset, rows: np.ndarray
) -> np.ndarray:
    values = np.empty(len(rows))
    for batch_slice, batch in iterate_batches(critic, data, rows):
        values[batch_slice] = measure(critic, batch).cpu().numpy()
    return values


@torch.enable_grad()
def compute_td_gradients(critic: Policy, data: Dataset, rows: np.ndarray, fields: Sequence[str]) -> np.ndarray:
    """The gradient of each row's |TD error| with respect to its own `fields`, side by side, in the data's units."""
    gradients = np.empty((len(rows), sum(getattr(data, name)[0].size for name in fields)))
    for batch_slice, batch in iterate_batches(critic, data, rows):
        inputs = [batch[name].requires_grad_() for name in fields]
        loss = compute_td_error(critic, batch).abs().sum()  # discrete actions have no gradient, hence zeros
        gradients[batch_slice] = torch.cat(torch.autograd.grad(loss, inputs, materialize_grads=True), 1).cpu().numpy()
    return gradients


def find_worst_actions(critic: Policy, data: Dataset, rows: np.ndarray, must_differ: bool = False) -> np.ndarray:
    """Return the discrete action with the lowest Q in each row; with `must_differ`, among those not logged there."""

    def select_worst(policy: Policy, batch: FieldTensors) -> Tensor:
        states, logged = batch["observations"], batch["actions"]
        indices = range(len(data.categories or ()))
        q = torch.stack([policy.compute_q(states, torch.full_like(logged, index)) for index in indices], dim=1)
        return (q.scatter(1, logged.long(), torch.inf) if must_differ else q).argmin(dim=1)

    return evaluate_rows(select_worst, critic, data, rows)
