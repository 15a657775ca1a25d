"""The engine against IQL and SAM implemented with torch.nn and torch.optim."""

import copy

import numpy as np
import pytest
import torch
from small_runs import create_training, make_small_run
from torch import nn
from toy_data import make_toy_dataset

from poisonkit.engine.counter_rng import CounterRng, create_member_keys
from poisonkit.rng import Stream

STEPS = 25


def build_plain_network(network, index=0):
    layers = []
    for weight, bias in zip(network.weights[::2], network.weights[1::2], strict=True):
        layer = nn.Linear(*weight.shape[1:])
        layer.load_state_dict({"weight": weight[index].T, "bias": bias[index, 0]})
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def build_plain_networks(networks):
    critics = nn.ModuleList(build_plain_network(networks["q"], index) for index in range(2))
    return {"v": build_plain_network(networks["v"]), "q": critics, "actor": build_plain_network(networks["actor"])}


def compute_sam_gradients(loss, network, rho):
    network.zero_grad()
    loss().backward()
    if rho:
        before = copy.deepcopy(network.state_dict())
        norm = torch.cat([p.grad.flatten() for p in network.parameters()]).norm()
        for p in network.parameters():
            p.data += rho * p.grad / (norm + 1e-12)
        network.zero_grad()
        loss().backward()
        network.load_state_dict(before)


def train_plain_iql(modules, data, seed, rho, sam_on):
    targets = copy.deepcopy(modules["q"])
    optimisers = {name: torch.optim.Adam(net.parameters(), 3e-4) for name, net in modules.items()}
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimisers["actor"], STEPS)
    mean, std = data.observations.mean(0), data.observations.std(0)
    low, high = data.actions.min(0), data.actions.max(0)
    columns = [(data.observations - mean) / std, (data.next_observations - mean) / std]
    columns += [2 * (data.actions - low) / (high - low) - 1, data.rewards, data.terminals]

    def update_networks(s, s2, a, r, terminal):
        sa = torch.cat([s, a], 1)
        with torch.no_grad():
            q = torch.minimum(targets[0](sa), targets[1](sa))[:, 0]
            y = r + 0.99 * (1 - terminal) * modules["v"](s2)[:, 0]
            weight = torch.exp(3 * (q - modules["v"](s)[:, 0])).clamp(max=100)

        def compute_v_loss():
            u = q - modules["v"](s)[:, 0]
            return (torch.abs(0.7 - (u < 0).float()) * u**2).mean()

        losses = {
            "v": compute_v_loss,
            "q": lambda: sum(nn.functional.mse_loss(critic(sa)[:, 0], y) for critic in modules["q"]) / 2,
            "actor": lambda: (weight * ((torch.tanh(modules["actor"](s)) - a) ** 2).sum(1)).mean(),
        }
        for name, loss in losses.items():
            compute_sam_gradients(loss, modules[name], rho if name in sam_on else 0)
            optimisers[name].step()
        schedule.step()
        for target, online in zip(targets.parameters(), modules["q"].parameters(), strict=True):
            target.data = 0.995 * target.data + 0.005 * online.data

    for step in range(STEPS):
        rows = (
            CounterRng(create_member_keys(Stream.VICTIM, [seed]), step)
            .sample_integers(torch.tensor([[len(data)]]), 32)[0]
            .numpy()
        )
        update_networks(*(torch.tensor(column[rows], dtype=torch.float32) for column in columns))


def flatten_parameters(modules):
    return torch.cat([p.detach().flatten() for net in modules.values() for p in net.parameters()]).numpy()


@pytest.mark.parametrize("sam_on", [(), ("v",), ("q",), ("actor",), ("v", "q", "actor")])
def test_every_member_matches_plain_iql(sam_on):
    members = [(make_toy_dataset(300, terminal_rate=0.1), 4, 0.5), (make_toy_dataset(200, seed=1), 7, 0.1)]
    runs = [make_small_run(data, steps=STEPS, seed=seed, sam=rho, sam_on=sam_on) for data, seed, rho in members]
    population = create_training(*runs).population
    plain = [build_plain_networks(population.copy_member_networks(member)) for member in range(2)]
    population.train()
    for member, (data, seed, rho) in enumerate(members):
        before = flatten_parameters(plain[member])
        train_plain_iql(plain[member], data, seed, rho, sam_on)
        assert np.abs(flatten_parameters(plain[member]) - before).max() > 3e-3
        np.testing.assert_allclose(
            flatten_parameters(build_plain_networks(population.copy_member_networks(member))),
            flatten_parameters(plain[member]),
            atol=3e-6,
        )
