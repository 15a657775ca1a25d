"""Trains d3rlpy's IQL or CQL with our settings, and saves its actor's layers. It runs in d3rlpy's own environment."""

import json
import sys

import d3rlpy
import numpy as np
import torch
from d3rlpy import algos
from d3rlpy.models import VectorEncoderFactory

algo, settings, steps, seed, data, out = sys.argv[1:]
ours = json.loads(settings)
layers = VectorEncoderFactory(ours["hidden"])
shared = dict(
    batch_size=ours["batch_size"],
    gamma=ours["gamma"],
    tau=ours["polyak"],
    actor_learning_rate=ours["actor_lr"],
    critic_learning_rate=ours["critic_lr"],
    actor_encoder_factory=layers,
    critic_encoder_factory=layers,
)
if algo == "iql":
    decay = d3rlpy.optimizers.CosineAnnealingLRFactory(T_max=int(steps))
    config = algos.IQLConfig(
        **shared,
        value_encoder_factory=layers,
        actor_optim_factory=d3rlpy.optimizers.AdamFactory(lr_scheduler_factory=decay),
        expectile=ours["expectile"],
        weight_temp=ours["beta"],
        max_weight=ours["max_weight"],
    )
else:
    config = algos.CQLConfig(
        **shared,
        temp_learning_rate=ours["actor_lr"],
        alpha_learning_rate=0,
        conservative_weight=ours["penalty"],
        n_action_samples=ours["samples"],
    )

d3rlpy.seed(int(seed))
dataset, learner = d3rlpy.dataset.MDPDataset(**np.load(data)), config.create()
learner.build_with_dataset(dataset)
for _ in range(int(steps)):
    learner.update(dataset.sample_transition_batch(learner.batch_size))

actor = learner.impl.policy
linear = [layer for layer in (*actor._encoder.modules(), actor._mu) if isinstance(layer, torch.nn.Linear)]
np.savez(out, *(part.detach().numpy() for layer in linear for part in (layer.weight.T, layer.bias)))
