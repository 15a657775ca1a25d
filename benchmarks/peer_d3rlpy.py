"""d3rlpy's updates a second, with our networks, batches and samples. It runs in d3rlpy's own environment.

It computes in float32, samples batches on the host, and uses its `compile_graph` on a GPU. Its IQL policy is Gaussian.
"""

import numpy as np
import torch
from d3rlpy import algos
from d3rlpy.dataset import MDPDataset
from d3rlpy.models import VectorEncoderFactory as Layers

from benchmarks.peer_protocol import read_request, serve_windows

request = read_request()
device = f"{request.device_type}:{request.device_index}"
deep, uneven, vae = Layers([256] * 3), Layers([400, 300]), Layers([750, 750])
kind, settings = {
    "iql": (algos.IQLConfig, {}),
    "cql": (algos.CQLConfig, dict(actor_encoder_factory=deep, critic_encoder_factory=deep, alpha_learning_rate=0)),
    "bcq": (
        algos.BCQConfig,
        dict(
            actor_encoder_factory=uneven,
            critic_encoder_factory=uneven,
            imitator_encoder_factory=vae,
            n_action_samples=10,
        ),
    ),
    "bear": (algos.BEARConfig, dict(imitator_encoder_factory=vae, warmup_steps=0, temp_learning_rate=0)),
    "td3bc": (algos.TD3PlusBCConfig, {}),
    "bc": (algos.BCConfig, dict(batch_size=256)),
}[request.algo]
learner = kind(**settings, compile_graph=request.device_type == "cuda").create(device=device)

rng, row_count = np.random.default_rng(0), request.row_count
states = rng.standard_normal((row_count, request.observation_size), np.float32)
actions = rng.uniform(-1, 1, (row_count, request.action_size)).astype(np.float32)
dataset = MDPDataset(states, actions, states[:, 0], np.arange(row_count) % 1000 == 999)
learner.build_with_dataset(dataset)
STEPS_PER_CALL = 2  # TD3+BC's period


def run_calls(call_count: int) -> None:
    for _ in range(call_count * STEPS_PER_CALL):
        learner.update(dataset.sample_transition_batch(learner.batch_size))
    if request.device_type == "cuda":
        torch.cuda.synchronize(device)


run_calls(3)  # warms up, and compiles on a GPU
serve_windows(run_calls, STEPS_PER_CALL, {})
