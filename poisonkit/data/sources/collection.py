"""Rolls out the shipped behaviour policies. Any change to what this produces needs a new `RECIPE_VERSION`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import TYPE_CHECKING

import numpy as np
from safetensors.numpy import load

from poisonkit.progress import track_progress
from poisonkit.sim.lockstep import Episode, open_envs, run_episodes
from poisonkit.sim.tasks import find_spec
from poisonkit.sim.workers import run_jobs

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

RECIPE_VERSION = 1
# Only these constants determine the shards, so the bytes do not depend on the number of cores.
SHARD_ROWS = 20_000
MAX_ENV_COUNT = 10
HORIZON = 1000


@dataclass(frozen=True, eq=False)
class ActorSnapshot:
    """The weights of a SAC actor at one training step."""

    weights: dict[str, np.ndarray]

    def sample_actions(self, rng: np.random.Generator, observations: np.ndarray) -> np.ndarray:
        weights = self.weights
        hidden = np.maximum(observations.astype(np.float32) @ weights["l1.weight"] + weights["l1.bias"], 0)
        hidden = np.maximum(hidden @ weights["l2.weight"] + weights["l2.bias"], 0)
        output = hidden @ weights["l3.weight"] + weights["l3.bias"]
        size = output.shape[1] // 2
        mean, log_std = output[:, :size], output[:, size:]
        return np.tanh(mean + np.exp(log_std.clip(-5, 2)) * rng.standard_normal(mean.shape, np.float32))


def collect_transitions(env_id: str, rows: int, *, replay: bool, description: str) -> dict[str, np.ndarray]:
    """Simulate `rows` transitions with the last snapshot or, with `replay`, with each for its `replay_share`."""
    stacked = load(
        files("poisonkit.data").joinpath(f"behaviour/{env_id.split('-')[0].lower()}.safetensors").read_bytes()
    )
    fractions = stacked["replay_share"].astype(float)
    if not replay:
        fractions = np.arange(len(fractions)) == len(fractions) - 1
    row_counts = np.diff(np.round(np.cumsum(fractions) / fractions.sum() * rows).astype(int), prepend=0)
    spec, jobs = find_spec(env_id), []
    for index, row_count in enumerate(row_counts.tolist()):
        layers = {key: value[index].T.astype(np.float32, order="C") for key, value in stacked.items() if "." in key}
        for start in range(0, row_count, SHARD_ROWS):
            seed = (RECIPE_VERSION, int(replay), index, start)
            jobs.append(partial(_collect_shard, spec, ActorSnapshot(layers), min(SHARD_ROWS, row_count - start), seed))

    arrays: dict[str, np.ndarray] = {}
    filled_row_count = 0
    with track_progress(description, rows) as advance:
        for shard in run_jobs(jobs, steps=rows):
            arrays = arrays or {key: np.empty((rows, *part.shape[1:]), part.dtype) for key, part in shard.items()}
            count = len(shard["rewards"])
            for key, part in shard.items():
                arrays[key][filled_row_count : filled_row_count + count] = part
            filled_row_count += count
            advance(count)
    return arrays


def _collect_shard(spec: EnvSpec, snapshot: ActorSnapshot, rows: int, seed: tuple[int, ...]) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    episodes: list[Episode] = []
    with open_envs(spec, min(MAX_ENV_COUNT, max(1, rows // HORIZON))) as envs:
        while rows:
            # Start only episodes that fit in `rows`, so that no step is discarded and only the last is truncated.
            seeds = rng.integers(2**31, size=min(MAX_ENV_COUNT, max(1, rows // HORIZON))).tolist()
            batch = run_episodes(envs, partial(snapshot.sample_actions, rng), seeds, min(HORIZON, rows))
            rows -= sum(len(episode.rewards) for episode in batch)
            episodes += batch
    last_rows = np.cumsum([len(episode.rewards) for episode in episodes]) - 1
    terminals, timeouts = np.zeros((2, last_rows[-1] + 1), bool)
    terminals[last_rows] = [episode.terminated for episode in episodes]
    timeouts[last_rows] = ~terminals[last_rows]
    return {
        "observations": np.concatenate([episode.observations[:-1] for episode in episodes], dtype=np.float32),
        "actions": np.concatenate([episode.actions for episode in episodes]),
        "rewards": np.concatenate([episode.rewards for episode in episodes]).astype(np.float32),
        "next_observations": np.concatenate([episode.observations[1:] for episode in episodes], dtype=np.float32),
        "terminals": terminals,
        "timeouts": timeouts,
    }
