"""Tiny networks and short runs, for tests."""

import torch

from poisonkit.agents.registry import AGENTS
from poisonkit.agents.run import Run
from poisonkit.agents.training import Training
from poisonkit.engine.execution import Execution
from poisonkit.rng import Stream

CPU = torch.device("cpu")
SMALL = {"hidden": (16, 16), "vae_hidden": (16, 16), "batch_size": 32, "samples": 3, "target_candidates": 3}
SMALL |= {"quantile_count": 3, "cosine_count": 4}


def make_small_settings(algo, **overrides):
    known_fields = AGENTS[algo].config_type.__struct_fields__
    return {key: value for key, value in (SMALL | overrides).items() if key in known_fields}


def make_small_run(dataset, algo="iql", steps=10, seed=0, sam=0.0, sam_on=("v",), **settings):
    return Run(dataset, algo, make_small_settings(algo, **settings), steps, seed, sam, sam_on)


def create_training(*runs, device=CPU, **execution):
    return Training(runs, Stream.VICTIM, device, Execution(**{"compile": False} | execution))


def run_training(*runs, **options):
    training = create_training(*runs, **options)
    training.population.train()
    return training


def flatten_weights(training, member=0):
    networks = training.population.copy_member_networks(member)
    return torch.cat([weight.flatten() for network in networks.values() for weight in network.weights])
