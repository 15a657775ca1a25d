"""Poison arrays that are already in memory, and see exactly what changed."""

import numpy as np

import poisonkit

rng = np.random.default_rng(0)
actions = rng.uniform(-1, 1, (1000, 2))
states = np.vstack([np.zeros(2), np.cumsum(0.1 * actions, axis=0)])
arrays = {
    "observations": states[:-1],
    "actions": actions,
    "rewards": -np.linalg.norm(states[1:], axis=1),
    "next_observations": states[1:],
    "terminals": np.zeros(1000, bool),
    "timeouts": np.arange(1000) == 999,
}

result = poisonkit.generate(arrays, method="random", rate=0.1, budget=0.5, fields="observations")

moved = np.abs(result.dataset.observations - arrays["observations"]) / arrays["observations"].std(axis=0)
print(f"{result.truth.chosen.sum()} states changed, by at most {moved.max():.2f} standard deviations")
print(f"{result.truth.touched.sum()} transitions hold one of them")
