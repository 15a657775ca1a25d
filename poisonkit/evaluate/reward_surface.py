"""Reward surfaces: a policy's return in a random plane through its acting networks' weights (Sullivan et al. 2022)."""

import dataclasses

import msgspec
import numpy as np
import torch
from torch import Tensor

from poisonkit.agents.policy import Policy
from poisonkit.engine.networks import Network
from poisonkit.evaluate.scores import compute_mean_returns
from poisonkit.rng import Stream
from poisonkit.sim.tasks import Task


class SurfaceSummary(msgspec.Struct, frozen=True):
    source: str
    algo: str
    sam: float
    seed: int
    centre: float
    mean_drop: float
    roughness: float
    returns: list[list[float]]  # indexed [y][x]


class SurfacesSummary(msgspec.Struct, frozen=True):
    env: str
    axis: list[float]
    episodes: int
    surfaces: list[SurfaceSummary]
    out: str | None


def sample_direction(network: Network, rng: np.random.Generator) -> list[Tensor]:
    """Gaussian, scaled for each neuron to the norm of its weights, and zero on the biases."""
    parts = []
    for index, weight in enumerate(network.weights):
        noise = torch.tensor(rng.standard_normal(weight.shape), dtype=weight.dtype)
        scale = weight.norm(dim=1, keepdim=True) / noise.norm(dim=1, keepdim=True)
        parts.append(torch.zeros_like(weight) if index % 2 else noise * scale)
    return parts


def compute_reward_surface(policy: Policy, task: Task | str, axis: np.ndarray, episodes: int, seed: int) -> np.ndarray:
    """Mean returns, indexed [y, x]. One seed gives policies of one shape the same random numbers."""
    acting = {name: policy.networks[name] for name in policy.agent.acting_networks}
    generators = [Stream.SURFACE.create_generator(seed, index) for index in range(2)]
    x_direction, y_direction = (
        {name: sample_direction(network, rng) for name, network in acting.items()} for rng in generators
    )

    def perturb_policy(x: float, y: float) -> Policy:
        networks = dict(policy.networks)
        for name, network in acting.items():
            parts = zip(network.weights, x_direction[name], y_direction[name], strict=True)
            networks[name] = network.with_weights([weight + x * dx + y * dy for weight, dx, dy in parts])
        return dataclasses.replace(policy, networks=networks)

    # A row at a time, to bound the memory.
    return np.array([compute_mean_returns(task, [perturb_policy(x, y) for x in axis], episodes) for y in axis], float)


def compute_flatness(surface: np.ndarray) -> dict[str, float]:
    """The centre's return, that minus the grid's mean, and the mean absolute difference between adjacent points."""
    centre = surface[len(surface) // 2, len(surface) // 2]
    differences = np.abs([np.diff(surface, axis=0), np.diff(surface, axis=1).T])
    return {
        "centre": float(centre),
        "mean_drop": float(centre - surface.mean()),
        "roughness": float(differences.mean()),
    }
