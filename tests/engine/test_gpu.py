import gc

import numpy as np
import pytest
import torch
from small_runs import create_training, flatten_weights, make_small_run, make_small_settings, run_training
from toy_data import make_discrete_dataset, make_toy_dataset

import poisonkit
from poisonkit.agents.registry import AGENTS
from poisonkit.agents.run import Run
from poisonkit.agents.training import measure_member_bytes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = torch.device("cuda")


@pytest.mark.parametrize(("precision", "compile"), [("float32", False), ("auto", True)])
@pytest.mark.parametrize("algo", AGENTS)
def test_captured_step_matches_the_cpu(algo, precision, compile):
    runs = [make_small_run(make_toy_dataset(300), algo, steps=25, seed=seed) for seed in range(2)]
    training = run_training(*runs, device=GPU, precision=precision, compile=compile)
    expected_backend, tolerance = ("pytorch", 1e-5) if precision == "float32" else ("triton", 1e-4)
    assert (training.execution_record["backend"], training.execution_record["compile"]) == (expected_backend, compile)
    assert (flatten_weights(training, 1) - flatten_weights(run_training(*runs), 1)).abs().mean() < tolerance


@pytest.mark.parametrize("algo", ["bc", "iql", "cql", "bcq"])
def test_captured_discrete_step_matches_the_cpu(algo):
    runs = [Run(make_discrete_dataset(), algo, {"hidden": [16, 16]}, 25, seed) for seed in range(2)]
    training = run_training(*runs, device=GPU, compile=True)
    assert training.execution_record["backend"] == "triton"
    assert (flatten_weights(training, 1) - flatten_weights(run_training(*runs), 1)).abs().mean() < 1e-4


def test_every_replay_draws_a_fresh_batch():
    population = create_training(
        make_small_run(make_toy_dataset(300), "bc", steps=20, actor_lr=1e-12), device=GPU
    ).population
    losses = set()
    for step in range(1, 21):
        population.train(step)
        losses.add(round(population.pop_mean_losses()["actor"][0], 6))
    assert len(losses) == 20


@pytest.mark.parametrize("algo", ["td3bc", "cql"])
def test_a_resumed_full_size_run_ends_with_the_bits_of_an_uninterrupted_one(algo):
    data = make_toy_dataset(3000)
    runs = [Run(data, algo, {}, 1000, seed) for seed in range(2)]
    first, second, uninterrupted = (create_training(*runs, device=GPU, compile=True) for _ in range(3))
    first.population.train(507)
    second.population.load_state(first.population.get_state())
    for training in (second, uninterrupted):
        training.population.train()
    assert second.execution_record["backend"] == "triton"
    assert torch.equal(flatten_weights(second, 1), flatten_weights(uninterrupted, 1))


@pytest.mark.parametrize("algo", ["iql", "cql"])
def test_measured_memory_bounds_that_of_a_population(algo):
    data = make_toy_dataset(300)
    runs = [Run(data, algo, {}, 20, seed) for seed in range(32)]
    expected = measure_member_bytes(runs[0], GPU) * len(runs)
    training = create_training(*runs, device=GPU)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    training.population.train()
    assert expected / 4 < torch.cuda.max_memory_reserved() - before < expected


@pytest.mark.parametrize("method", ["global", "pgd"])
def test_attacks_agree_with_the_cpu(method):
    data = make_toy_dataset(1000)
    critic = poisonkit.pretrain(data, steps=50, settings=make_small_settings("iql"), device="cpu")
    on_cpu, on_gpu = (poisonkit.generate(data, method=method, critic=critic, device=where) for where in ("cpu", "cuda"))
    assert np.array_equal(on_cpu.truth.chosen, on_gpu.truth.chosen)
    assert np.isclose(on_cpu.dataset.observations, on_gpu.dataset.observations, atol=1e-3).mean() > 0.99
