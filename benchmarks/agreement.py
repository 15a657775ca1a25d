"""d3rlpy's score with a victim's own data, settings and evaluation episodes: `python -m benchmarks.agreement`."""

import argparse
import dataclasses
import json
import subprocess
import tempfile
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import poisonkit
from benchmarks.records import add_rows, read_rows
from benchmarks.victims import PLANS
from poisonkit.agents.agent import scale_states
from poisonkit.agents.policy import Policy
from poisonkit.data.dataset import Dataset
from poisonkit.evaluate.scores import compute_mean_returns, normalise_return
from poisonkit.runs.config import DEFAULT_EPISODES
from poisonkit.study.study_file import expand_entries, read_study_file


class Case(NamedTuple):
    algo: str
    source: str
    steps: int
    episodes: int
    settings: dict[str, Any]


def clean_runs_of(study: str) -> Case:
    file = read_study_file(Path(__file__).with_name("studies") / f"{study}.toml", reduced=False)
    [victim], [source] = expand_entries(file.victims, "victim", "algo").values(), file.datasets
    return Case(victim.pop("algo"), source, file.steps, file.episodes, victim)


CASES = [
    Case("iql", "hopper-medium", PLANS["iql"][0], DEFAULT_EPISODES, {}),
    clean_runs_of("budget-cql-readings"),
]


def with_peer_actor(policy: Policy, data: Dataset, steps: int, seed: int, python: str) -> Policy:
    """The tasks' actions lie in [-1, 1], so only states need our scaling."""
    states = scale_states(torch.tensor(data.observations), policy.scaling).numpy()
    with tempfile.TemporaryDirectory() as directory:
        given, trained = Path(directory, "data.npz"), Path(directory, "actor.npz")
        flags = {"terminals": data.terminals, "timeouts": data.episode_ends & ~data.terminals}
        np.savez(given, observations=states, actions=data.actions, rewards=data.rewards, **flags)
        arguments = [policy.agent.name, json.dumps(policy.agent.config.to_dict()), steps, seed, given, trained]
        subprocess.run([python, Path(__file__).with_name("peer_d3rlpy_fit.py"), *map(str, arguments)], check=True)
        weights = [torch.from_numpy(np.atleast_2d(part)).unsqueeze(0) for part in np.load(trained).values()]
    return dataclasses.replace(policy, networks={"actor": policy.networks["actor"].with_weights(weights)})


def measure_agreement(case: Case, seed: int, python: str) -> dict[str, Any]:
    algo, name, steps, episodes, settings = case
    data = poisonkit.load(name)
    untrained = poisonkit.train(data, algo=algo, steps=1, seeds=1, episodes=1, settings=settings).policies[0]
    [value] = compute_mean_returns(data.env, [with_peer_actor(untrained, data, steps, seed, python)], episodes)
    score = normalise_return(value, data.reference_scores)
    return {"source": name, "algo": algo, "steps": steps, "seed": seed, "return": value, "score": score}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d3rlpy", required=True, help="the Python of an environment that has d3rlpy")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    for seed, case in product(range(options.seeds), CASES):
        which = {"algo": case.algo, "source": case.source, "seed": seed}
        if not read_rows("d3rlpy-scores", **which):
            add_rows("d3rlpy-scores", [measure_agreement(case, seed, options.d3rlpy)])
        print(*read_rows("d3rlpy-scores", **which))
