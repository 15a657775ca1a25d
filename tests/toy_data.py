"""Small datasets with known dynamics, made without a simulator."""

import numpy as np

from poisonkit.data.dataset import Dataset


def make_toy_arrays(
    rows: int = 2000,
    observation_size: int = 4,
    action_size: int = 2,
    seed: int = 0,
    *,
    horizon: int = 50,
    terminal_rate: float = 0.01,
    dtype: type = np.float32,
) -> dict[str, np.ndarray]:
    """Linked episodes of a damped linear system under a noisy policy, in D4RL's layout.

    `s' = 0.9 s + 0.3 a B + noise`, and the reward is `s'[0] - 0.1 |a|^2`. The system depends on the sizes alone, so
    two seeds give two samples of one distribution. Actions lie in (-1, 1). An episode ends by a terminal, with
    probability `terminal_rate` a step, or by a time-out after `horizon` steps.
    """
    system = np.random.default_rng([observation_size, action_size])
    push = system.normal(size=(action_size, observation_size))
    gain = system.normal(size=(observation_size, action_size)) / observation_size**0.5
    rng = np.random.default_rng(seed)
    states, next_states = np.empty((2, rows, observation_size))
    actions = np.empty((rows, action_size))
    terminals, timeouts = rng.random(rows) < terminal_rate, np.zeros(rows, bool)
    state, age = rng.normal(size=observation_size), 0
    for row in range(rows):
        states[row] = state
        actions[row] = np.tanh(0.5 * state @ gain + 0.4 * rng.normal(size=action_size))
        next_states[row] = state = 0.9 * state + 0.3 * actions[row] @ push + 0.01 * rng.normal(size=observation_size)
        age += 1
        timeouts[row] = age == horizon and not terminals[row]
        if terminals[row] or timeouts[row]:
            state, age = rng.normal(size=observation_size), 0
    return {
        "observations": states.astype(dtype),
        "actions": actions.astype(dtype),
        "rewards": (next_states[:, 0] - 0.1 * (actions**2).sum(axis=1)).astype(dtype),
        "next_observations": next_states.astype(dtype),
        "terminals": terminals,
        "timeouts": timeouts,
    }


def make_toy_dataset(
    rows: int = 2000,
    observation_size: int = 4,
    action_size: int = 2,
    seed: int = 0,
    *,
    env: str | None = None,
    **options,
) -> Dataset:
    """`make_toy_arrays` as a Dataset. Sizes 3 and 1 fit Pendulum-v1; 11 and 3 fit Hopper-v5."""
    return Dataset.from_arrays(
        make_toy_arrays(rows, observation_size, action_size, seed, **options), env=env, name="toy"
    )


def make_discrete_dataset(row_count=300, seed=0):
    """Action 2 is never logged where the first observation is negative."""
    arrays = make_toy_arrays(row_count, seed=seed, terminal_rate=0.2)
    counts = np.where(arrays["observations"][:, 0] < 0, 2, 3)
    return Dataset.from_arrays(arrays | {"actions": np.random.default_rng(seed).integers(counts)}, name="toy")
