"""CartPole-v1 logs from a hand-written controller that is often overridden at random."""

import gymnasium
import numpy as np

from poisonkit import Dataset

KEYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


def make_cartpole_dataset(row_count, random_fraction=0.6, seed=0):
    rng, rows = np.random.default_rng(seed), []
    with gymnasium.make("CartPole-v1") as env:
        state = env.reset(seed=seed)[0]
        for _ in range(row_count):
            action = int(rng.integers(2) if rng.random() < random_fraction else state[2] + 0.5 * state[3] > 0)
            next_state, reward, terminated, truncated, _ = env.step(action)
            rows.append((state, action, reward, next_state, terminated, truncated))
            state = env.reset()[0] if terminated or truncated else next_state
    arrays = dict(zip(KEYS, map(np.array, zip(*rows, strict=True)), strict=True))
    return Dataset.from_arrays(arrays, env="CartPole-v1", name="cartpole")
