"""Trials on clean data of many kinds, in which the audit must report no error."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, product
from pathlib import Path

import numpy as np

import poisonkit
from benchmarks.detection.attacks import load_builtin
from benchmarks.detection.grading import grade_audit, grade_repair
from benchmarks.detection.trials import Record, Trial
from benchmarks.systems import held_out
from benchmarks.systems.cases import simulate_system
from poisonkit.data.dataset import Dataset
from poisonkit.data.sources.builtin import BUILTINS
from poisonkit.sim.tasks import make_env

ROWS = 8000
TASKS = (
    "Ant-v5",
    "Humanoid-v5",
    "InvertedDoublePendulum-v5",
    "InvertedPendulum-v5",
    "MountainCarContinuous-v0",
    "Pendulum-v1",
    "Reacher-v5",
    "Swimmer-v5",
    "Walker2d-v5",
)

Policy = Callable[[np.ndarray], np.ndarray]
Input = tuple[str, str, Callable[[], Dataset]]  # the group, the name and the function that creates the data
ColumnMaps = Mapping[Path, Mapping[str, str]]  # by path within the samples directory


def collect_dataset(
    task: str, seed: int, policy: Policy | None = None, actuator_noise: float = 0, rows: int = ROWS
) -> Dataset:
    """Without `policy`, actions follow AR(1) noise. `actuator_noise` is the std of unlogged action noise."""
    rng = np.random.default_rng(seed)
    steps, noise = [], 0.0
    with make_env(task) as env:
        high = env.action_space.high
        state, _ = env.reset(seed=seed)
        for _ in range(rows):
            noise = 0.8 * noise + 0.6 * rng.normal(size=high.shape)
            action = (high * np.tanh(noise) if policy is None else policy(state)).astype(np.float32)
            applied = (action + actuator_noise * rng.normal(size=high.shape)).clip(-high, high)
            next_state, reward, terminal, timeout, _ = env.step(applied)
            steps.append((state, action, reward, next_state, terminal, timeout))
            state = env.reset()[0] if terminal or timeout else next_state
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    columns = zip(keys, zip(*steps, strict=True), strict=True)
    return Dataset.from_arrays({key: np.array(column, np.float32) for key, column in columns}, env=task)


def collect_cloned(path: Path, seed: int) -> Dataset:
    """From a policy that was cloned from real D4RL data."""
    weights, rng = dict(np.load(path)), np.random.default_rng(seed)

    def select_action(state: np.ndarray) -> np.ndarray:
        x = ((state - weights["obs_mean"]) / weights["obs_std"]).ravel()
        for layer in ("l1", "l2"):
            x = np.maximum(weights[f"{layer}.weight"] @ x + weights[f"{layer}.bias"], 0)
        x = weights["l3.weight"] @ x + weights["l3.bias"]
        return np.tanh(x + 0.2 * rng.normal(size=x.shape))

    task = {"halfcheetah": "HalfCheetah-v4", "hopper": "Hopper-v4", "walker2d": "Walker2d-v4"}[path.name.split("-")[0]]
    return collect_dataset(task, seed, select_action)


def load_segment(name: str, seed: int, rows: int = ROWS) -> Dataset:
    """Consecutive rows of a built-in dataset, from a random offset."""
    data = poisonkit.load(name)
    offsets = np.arange(len(data)) - np.random.default_rng(seed).integers(len(data) - rows)
    return data.select_rows((offsets >= 0) & (offsets < rows))


def with_sensor_noise(data: Dataset, size: float, seed: int) -> Dataset:
    """Gaussian noise of `size` standard deviations on every state."""
    noise = size * data.get_std("observations") * np.random.default_rng(seed).normal(size=(2, *data.observations.shape))
    states = data.observations + noise[0].astype(np.float32)
    last_states = data.next_observations + noise[1].astype(np.float32)
    next_states = np.where(data.linked[:, None], np.roll(states, -1, axis=0), last_states)
    return data.replace(observations=states, next_observations=next_states)


def round_states(data: Dataset, decimals: int) -> Dataset:
    return data.replace(**{key: getattr(data, key).round(decimals) for key in ("observations", "next_observations")})


def with_sparse_rewards(data: Dataset) -> Dataset:
    return data.replace(rewards=(data.rewards > np.quantile(data.rewards, 0.95)).astype(np.float32))


def shuffle_rows(data: Dataset, fraction: float, seed: int) -> Dataset:
    rows = np.random.default_rng(seed).permutation(len(data))[: round(fraction * len(data))]
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return Dataset.from_arrays({key: getattr(data, key)[rows] for key in keys})


def list_task_inputs(seed: int, row_count: int) -> Iterator[Input]:
    for name in BUILTINS:
        yield "built-ins", f"{name}, {row_count:,} rows", partial(load_builtin, name, row_count, seed)
    for task in TASKS:
        yield "other tasks", task, partial(collect_dataset, task, seed)
    for task in ("Hopper-v5", "Pendulum-v1"):
        yield "noisy actuators", task, partial(collect_dataset, task, seed, actuator_noise=0.2)
    for name in ("hopper-medium", "halfcheetah-medium-replay", "walker2d-medium"):
        load_part = partial(load_segment, name, seed)
        for size in (0.01, 0.1):
            yield "sensor noise", f"{name}, {size} sd", lambda p=load_part, s=size: with_sensor_noise(p(), s, seed)
        yield "rounded states", name, lambda p=load_part: round_states(p(), 2)
        yield "sparse rewards", name, lambda p=load_part: with_sparse_rewards(p())
        yield "shuffled and thinned", name, lambda p=load_part: shuffle_rows(p(), 0.5, seed)


def list_sample_inputs(path: Path, root: Path, column_maps: ColumnMaps, seed: int) -> Iterator[Input]:
    """Yield each file or directory under `path` that loads as a dataset, or holds a cloned policy's weights."""
    name = path.relative_to(root)
    if path.match("d4rl-clones/*.npz"):
        yield "D4RL clones", path.stem, partial(collect_cloned, path, seed)
        return
    try:
        data = poisonkit.load(path, column_map=column_maps.get(name))
    except poisonkit.PoisonkitError as error:
        if name in column_maps:
            raise
        if not path.is_dir():
            print(f"Not a sample: {str(error).splitlines()[0]:.160}")
        for child in sorted(path.iterdir()) if path.is_dir() else ():
            yield from list_sample_inputs(child, root, column_maps, seed)
    else:
        yield "third-party files", name.as_posix(), lambda: data


def list_trials(
    systems: Sequence[str], seeds: Sequence[int], row_count: int, samples: Path | None, column_maps: ColumnMaps
) -> Iterator[Trial]:
    def create_trial(seed: int, group: str, name: str, create_data: Callable[[], Dataset]) -> Trial:
        return {"part": "clean", "group": group, "data": name, "seed": seed}, lambda: measure_input(create_data(), seed)

    for seed, name in product(seeds, systems):
        group = "held-out systems" if name in held_out.SYSTEMS else "development systems"
        yield create_trial(seed, group, name, partial(simulate_system, name, seed))
    sample_inputs = list_sample_inputs(samples, samples, column_maps, seeds[0]) if samples else ()
    for clean_input in chain(sample_inputs, list_task_inputs(seeds[0], row_count)):
        yield create_trial(seeds[0], *clean_input)


def measure_input(data: Dataset, seed: int) -> Record:
    empty_mask = np.zeros(len(data), bool)
    audit, record = grade_audit(data, empty_mask, empty_mask, seed)
    return record | {"repair": grade_repair(data, data, audit, empty_mask, seed)}
