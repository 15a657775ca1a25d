"""Clean scores of the victims: `python -m benchmarks.victims [ALGO:DATASET ...] [--precision P]`.

It adds the cells that docs/results/victims.csv lacks, resumes after a kill, and prints the table.
"""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

import poisonkit
from benchmarks.records import add_rows, read_rows
from poisonkit.data.dataset import Dataset
from poisonkit.data.sources.builtin import BUILTINS
from poisonkit.data.sources.cache import get_cache_root
from poisonkit.evaluate.scores import FIRST_EVALUATION_SEED
from poisonkit.evaluate.statistics import estimate_mean
from poisonkit.report.formatting import format_estimate, format_number
from poisonkit.report.tables import Table, format_markdown
from poisonkit.runs.config import DEFAULT_EPISODES
from poisonkit.sim.lockstep import open_envs, run_episodes
from poisonkit.sim.tasks import find_spec

PLANS = dict.fromkeys(("bc", "td3bc", "iql", "riql"), (50_000, 3)) | dict.fromkeys(("bcq", "bear", "cql"), (20_000, 2))
CELLS = [(algo, name) for name in ("hopper-medium", "walker2d-medium") for algo in PLANS]
CELLS += [(algo, name) for name in BUILTINS for algo in ("iql", "riql") if (algo, name) not in CELLS]
METRIC_HEADERS = {
    "score": "score",
    "discounted_return": "discounted return",
    "episode_length": "episode length",
    "q_at_falls": "terminal Q",
}


def measure_episode_metrics(policy: poisonkit.Policy, env: str) -> dict[str, float]:
    """Return the mean discounted return, which victims maximise, and episode length; a score is undiscounted."""
    spec = find_spec(env)
    with open_envs(spec, DEFAULT_EPISODES) as envs:
        episodes = run_episodes(
            envs, policy, FIRST_EVALUATION_SEED + np.arange(DEFAULT_EPISODES), spec.max_episode_steps
        )
    return {
        "discounted_return": np.mean([np.polyval(episode.rewards[::-1], 0.99) for episode in episodes]),
        "episode_length": np.mean([len(episode.rewards) for episode in episodes]),
    }


def compute_terminal_q(policy: poisonkit.Policy, data: Dataset) -> float | None:
    """Return the mean Q of terminal rows. The true value is their reward, so a higher one ignores termination."""
    if "q" not in policy.networks or not data.terminals.any():
        return None
    states, actions = (torch.tensor(part[data.terminals]) for part in (data.observations, data.actions))
    return float(policy.compute_q(states, actions).mean())


def measure_victim(algo: str, name: str, steps: int, seeds: int, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    if algo == "riql":  # the table shows the published loss
        settings = {**settings, "terminal_scale": 1}
    directory = (
        get_cache_root() / "benchmarks" / "-".join([algo, name, *(f"{key}={settings[key]}" for key in settings)])
    )
    data, rows = poisonkit.load(name), []
    result = poisonkit.train(data, algo=algo, steps=steps, seeds=seeds, settings=settings, out=directory)
    for run, policy in zip(result.summary["runs"], result.policies, strict=True):
        row = {key: run[key] for key in ("source", "algo", "steps", "seed", "return", "score", "data_hash")}
        diagnostics = (
            measure_episode_metrics(policy, BUILTINS[name].env) | {"q_at_falls": compute_terminal_q(policy, data)}
            if policy
            else {}
        )
        row |= {"precision": run["execution"]["precision"], "data_score": result.summary["sources"][0]["score"]}
        rows.append(row | diagnostics)
    return rows


def index_by_seed(runs: Sequence[Mapping[str, str]], key: str) -> dict[int, float | None]:
    return {int(run["seed"]): float(run[key]) if run[key] else None for run in runs}


def format_metrics(runs: Sequence[Mapping[str, str]]) -> list[str]:
    """Return one table cell for each key of `METRIC_HEADERS`."""
    score, *means = (estimate_mean(list(index_by_seed(runs, key).values())) for key in METRIC_HEADERS)
    return [format_estimate(score), *(format_number(each["mean"]) for each in means)]


def build_table_rows() -> Iterator[list[str]]:
    for algo, name in CELLS:
        if runs := read_rows("victims", algo=algo, source=name):
            yield [
                f"{name} ({format_number(float(runs[0]['data_score']))})",
                algo,
                runs[0]["precision"],
                *format_metrics(runs),
            ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", metavar="ALGO:DATASET")
    parser.add_argument("--precision", default="float32")
    options = parser.parse_args()
    for algo, name in [cell.split(":") for cell in options.cells] or CELLS:
        if not read_rows("victims", algo=algo, source=name):
            add_rows("victims", measure_victim(algo, name, *PLANS[algo], {"precision": options.precision}))
    headers = ["dataset (its own score)", "victim", "precision", *METRIC_HEADERS.values()]
    print(format_markdown(Table("Clean scores", headers, list(build_table_rows()))))
