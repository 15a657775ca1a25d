"""The CPU time of `audit` and `clean` against rows, episodes and columns."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import poisonkit
from benchmarks.detection.trials import Record, Trial, measure_cpu_time
from poisonkit.data.dataset import Dataset

ACTION_SIZE = 6
LATENT_SIZE = 17
# Rows, episodes and observation columns.
SHAPES = (
    (10_000, 50, 17),
    (100_000, 500, 17),
    (1_000_000, 5000, 17),
    (100_000, 10, 17),
    (100_000, 10_000, 17),
    (10_000, 50, 100),
    (10_000, 50, 400),
    (10_000, 50, 1600),
)


def list_trials(seed: int) -> Iterator[Trial]:
    for shape in SHAPES:
        yield {"part": "timing", "shape": list(shape), "seed": seed}, partial(measure_shape, *shape, seed)


def simulate_shape(row_count: int, episode_count: int, column_count: int, seed: int) -> Dataset:
    """Noisy linear sensors on a stable nonlinear system under random actions."""
    rng, step_count = np.random.default_rng(seed), row_count // episode_count
    coupling, gains = rng.normal(0, 0.05, (LATENT_SIZE, LATENT_SIZE)), rng.normal(0, 0.2, (ACTION_SIZE, LATENT_SIZE))
    actions = rng.uniform(-1, 1, (episode_count, step_count, ACTION_SIZE))
    latents = rng.normal(0, 0.6, (episode_count, step_count + 1, LATENT_SIZE))
    for step in range(step_count):
        latents[:, step + 1] = 0.9 * latents[:, step] + np.tanh(latents[:, step] @ coupling + actions[:, step] @ gains)
    states = (latents @ rng.normal(size=(LATENT_SIZE, column_count))).astype(np.float32)
    states += 0.02 * rng.standard_normal(states.shape, np.float32)
    return Dataset.from_arrays(
        observations=states[:, :-1].reshape(row_count, -1),
        actions=actions.reshape(row_count, -1).astype(np.float32),
        rewards=latents[:, 1:, 0].reshape(row_count).astype(np.float32),
        next_observations=states[:, 1:].reshape(row_count, -1),
        terminals=np.zeros(row_count, bool),
        timeouts=np.arange(1, row_count + 1) % step_count == 0,
    )


def measure_shape(row_count: int, episode_count: int, column_count: int, seed: int) -> Record:
    """With noise on 1% of the states, so that the audit refits its models and `clean` imputes."""
    source = simulate_shape(row_count, episode_count, column_count, seed)
    data = poisonkit.generate(source, method="random", rate=0.01, seed=seed, device="cpu").dataset
    audit, audit_seconds = measure_cpu_time(poisonkit.audit, data, seed=seed, device="cpu")
    _, repair_seconds = measure_cpu_time(poisonkit.clean, data, audit=audit, seed=seed, device="cpu")
    return {"verdict": audit.verdict, "audit_seconds": audit_seconds, "clean_seconds": audit_seconds + repair_seconds}
