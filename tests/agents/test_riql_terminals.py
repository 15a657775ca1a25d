import numpy as np
import torch
from small_runs import make_small_run, run_training

import poisonkit


def test_q_at_rare_terminal_rows_is_near_their_reward_by_default():
    """Each step earns 5, so Q is about 5 / (1 - 0.9) = 50. Action 1, in 2% of rows, terminates: its Q is 5."""
    rng = np.random.default_rng(0)
    states, terminals = rng.normal(size=(4001, 1)), rng.random(4000) < 0.02
    actions = np.where(terminals, 1, rng.uniform(-1, 0.5, 4000))[:, None]
    arrays = {"observations": states[:-1], "next_observations": states[1:], "actions": actions}
    data = poisonkit.load(arrays | {"rewards": 5 + rng.uniform(-5, 5, 4000), "terminals": terminals})
    settings = {"gamma": 0.9, "polyak": 0.1, "critic_lr": 1e-2, "batch_size": 128, "critics": 2}
    runs = [make_small_run(data, "riql", steps=600, **settings, **own) for own in ({}, {"terminal_scale": 1})]
    rows = [torch.tensor(column[terminals]).float() for column in (data.observations, data.actions)]
    default_q, paper_q = (float(policy.compute_q(*rows).mean()) for policy in run_training(*runs).build_policies())
    assert default_q < 15
    assert paper_q > 35
