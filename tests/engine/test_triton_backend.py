"""The kernels run on the GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from small_runs import create_training, flatten_weights, make_small_run, run_training
from torch.fx.experimental.proxy_tensor import make_fx
from toy_data import make_discrete_dataset, make_toy_dataset

pytest.importorskip("triton")

from poisonkit.agents.registry import AGENTS
from poisonkit.agents.run import Run
from poisonkit.audit.models.critic import CriticLearner
from poisonkit.engine import input_gradients
from poisonkit.engine.backends import selection
from poisonkit.engine.backends.triton import adam, backend, mlp
from poisonkit.engine.backends.triton.backend import TritonBackend
from poisonkit.engine.backends.triton.passes import RUN_PASSES
from poisonkit.engine.execution import Execution
from poisonkit.engine.learner import Member
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.engine.population import Population
from poisonkit.engine.replay_buffer import TrainingData
from poisonkit.rng import Stream

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FLOAT16 = {"device": DEVICE, "precision": "float16"}
interpreter_only = pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU rounds float32 operands to TF32")
# Layer sizes and rows: three depths, a split batch, and widths of several tiles.
SHAPES = [
    ((23, 40, 30, 1), 70),
    ((5, 100, 30, 20, 6), 1100),
    ((4, 8, 2), 3),
    ((23, 300, 20, 6), 70),
    ((300, 20, 2), 70),
]


@pytest.fixture(autouse=True)
def _allow_interpreter(monkeypatch):
    monkeypatch.setattr(selection, "is_triton_supported", lambda device: True)


def run_plain_mlp(inputs, parameters, activation):
    x = inputs.repeat_interleave(2, dim=0)
    for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        x = getattr(torch.nn.functional, activation)(x @ weight + bias)
    return x @ parameters[-2] + parameters[-1]


def compute_errors(sizes, row_count, activation, operand_dtype, loss_scale=1.0):
    """Against float64, of the output and of each gradient, for two members of two copies."""
    rng = np.random.default_rng(0)
    parameters = NetworkSpec(sizes, 0, copies=4).create_initial_weights(rng)
    tensors = [torch.tensor(rng.normal(size=(2, row_count, sizes[0]))).float(), *parameters]

    def evaluate(function, dtype):
        inputs, *parameters = leaves = [tensor.to(DEVICE, dtype).detach().requires_grad_() for tensor in tensors]
        output = function(inputs, parameters)
        return output.detach(), *torch.autograd.grad((output - 1).square().mean() * loss_scale, leaves)

    actual = evaluate(lambda x, w: Network(w, 2, activation, TritonBackend(operand_dtype))(x), torch.float32)
    expected = evaluate(lambda x, w: run_plain_mlp(x, w, activation), torch.float64)
    return np.array([float((x - y).norm() / y.norm()) for x, y in zip(actual, expected, strict=True)])


@interpreter_only
@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize(("sizes", "row_count"), SHAPES)
def test_float32_operands_give_the_plain_output_and_gradients(sizes, row_count, activation):
    assert compute_errors(sizes, row_count, activation, torch.float32).max() < 2e-6


@pytest.mark.parametrize(("sizes", "row_count"), SHAPES)
@pytest.mark.parametrize("loss_scale", [1e-15, 1e15])
def test_float16_errors_are_those_of_a_10_bit_mantissa_at_any_loss_scale(sizes, row_count, loss_scale):
    # SiLU, since a ReLU that rounding switches would dominate the error.
    assert compute_errors(sizes, row_count, "silu", torch.float16, loss_scale).max() < 2**-9


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("value", "weight"), [(1e5, 1e-3), (1e3, 1e3), (1.0, 1e5)])
def test_a_value_beyond_float16_gives_nan_and_never_saturates(value, weight):
    shapes = NetworkSpec((1, 16, 1), 0).shapes
    network = Network([torch.full(shape, weight, device=DEVICE) for shape in shapes], backend=TritonBackend())
    assert network(torch.full((1, 1, 1), value, device=DEVICE)).isnan().all()


@interpreter_only
@pytest.mark.parametrize("algo", AGENTS)
def test_training_with_float32_operands_follows_the_pytorch_backend(algo, monkeypatch):
    sam = 0.1 if AGENTS[algo].sam_networks else 0.0
    settings = {"batch_size": 8} | ({"critics": 2, "hidden": [8], "batch_size": 4} if algo == "tracer" else {})
    runs = [make_small_run(make_toy_dataset(200), algo, steps=2, seed=seed, sam=sam, **settings) for seed in range(2)]
    expected = run_training(*runs).population.get_state()
    monkeypatch.setattr(selection, "create_backend", lambda precision: TritonBackend(torch.float32))
    training = run_training(*runs, **FLOAT16)
    assert training.execution_record["backend"] == "triton"
    torch.testing.assert_close(training.population.get_state(), expected, rtol=1e-3, atol=1e-6)


def test_a_discrete_victim_passes_verification():
    run = Run(make_discrete_dataset(), "bcq", {"hidden": [16], "batch_size": 32, "critics": 2}, steps=1, seed=0)
    assert run_training(run, **FLOAT16).execution_record["backend"] == "triton"


def test_a_resumed_run_ends_with_the_same_bits():
    run = make_small_run(make_toy_dataset(200), "td3bc", steps=4)
    first, second = create_training(run, **FLOAT16), create_training(run, **FLOAT16)
    first.population.train(3)
    second.population.load_state(first.population.get_state())
    for training in (first, second):
        training.population.train()
    assert second.execution_record["backend"] == "triton"
    assert torch.equal(flatten_weights(first), flatten_weights(second))


def create_overflowing_run(seed):
    data = make_toy_dataset(200)
    data = data.replace(observations=data.observations * 1e6, next_observations=data.next_observations * 1e6)
    return make_small_run(data, "iql", steps=2, seed=seed, normalise_states=False)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_overflow_stays_in_its_member():
    runs = [make_small_run(make_toy_dataset(200), steps=2, seed=seed, normalise_states=False) for seed in range(2)]
    expected, actual = run_training(*runs, **FLOAT16), run_training(runs[0], create_overflowing_run(1), **FLOAT16)
    assert actual.population.get_diverged_mask() == [False, True]
    assert actual.execution_record["backend"] == "triton"
    assert torch.equal(flatten_weights(actual), flatten_weights(expected))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflow_fallback_gives_the_float32_result():
    runs = [make_small_run(make_toy_dataset(200), steps=2, normalise_states=False), create_overflowing_run(1)]
    training = create_training(*runs, **FLOAT16)
    training.population.train_with_overflow_fallback()
    assert training.execution_record["precision"] == "float32"
    assert torch.equal(
        flatten_weights(training, 1), flatten_weights(run_training(*runs, device=DEVICE, precision="float32"), 1)
    )


def inject_gradient_fault(monkeypatch):
    split = mlp._split_gradients
    monkeypatch.setattr(mlp, "_split_gradients", lambda *arguments: [part * 2 for part in split(*arguments)])


def inject_optimizer_fault(monkeypatch):
    def launch_twice(step):
        for _ in range(2):
            adam.launch_optimizer_step(step)

    monkeypatch.setattr(backend, "launch_optimizer_step", launch_twice)


def inject_launch_error(monkeypatch):
    monkeypatch.setattr(backend, "launch_optimizer_step", lambda step: 1 / 0)


@pytest.mark.parametrize(
    ("inject", "message"),
    [
        (inject_gradient_fault, "network 'actor' has a relative error of 1"),
        (inject_optimizer_fault, "differs after an optimizer step"),
        (inject_launch_error, "ZeroDivisionError"),
    ],
)
def test_a_faulty_backend_falls_back_to_pytorch_and_logs_it(inject, message, monkeypatch, caplog):
    inject(monkeypatch)
    run = make_small_run(make_toy_dataset(200), "bc", steps=3)
    training = run_training(run, **FLOAT16)
    assert message in caplog.text
    assert (training.execution_record["backend"], training.execution_record["precision"]) == ("pytorch", "float32")
    assert torch.equal(
        flatten_weights(training), flatten_weights(run_training(run, device=DEVICE, precision="float32"))
    )


def test_scheduling_merges_independent_passes_and_keeps_mutation_order():
    parameters = [
        tensor.to(DEVICE) for tensor in NetworkSpec((4, 8, 4), 0).create_initial_weights(np.random.default_rng(0))
    ]

    def compute_outputs(x, *parameters):
        network, y = Network(parameters, backend=TritonBackend()), x.clone()
        first = network(y)
        chained = network(first) + y
        y.mul_(2)
        return [chained + network(y)]

    inputs = [torch.linspace(-1, 1, 12, device=DEVICE).view(1, 3, 4), *parameters]
    scheduled = TritonBackend().schedule_graph(make_fx(compute_outputs)(*inputs), inputs)
    assert sum(node.target is RUN_PASSES for node in scheduled.graph.nodes) == 2
    assert torch.equal(scheduled(*inputs)[0], compute_outputs(*inputs)[0])


@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 166_912), (89, 101_376), (90, 232_448)])
def test_kernels_compile_and_fit_shared_memory(capability, shared_bytes):
    script = Path(__file__).parents[1] / "compile_kernels.py"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, script, str(capability)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    kernels = [line.split() for line in process.stdout.splitlines()]
    assert len({name for name, _ in kernels}) == 4
    assert max(int(size) for _, size in kernels) <= shared_bytes


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_input_gradients_use_triton_except_after_an_overflow(monkeypatch):
    monkeypatch.setattr(input_gradients, "MIN_ROWS_FOR_TRITON", 0)
    rng = np.random.default_rng(0)
    network = Network(NetworkSpec((4, 16, 1), 0).create_initial_weights(rng), activation="silu").to(DEVICE)
    accelerated = input_gradients.AcceleratedNetworks({"q": network}, DEVICE, 1)
    errors = []
    for scale in (1, 1e6):
        x = torch.tensor(rng.normal(size=(1, 20, 4)) * scale, dtype=torch.float32, device=DEVICE, requires_grad=True)
        [expected] = torch.autograd.grad(network(x).sum(), x)
        actual = accelerated.compute_input_gradient(lambda networks, x: networks["q"](x), x)
        errors.append(float((actual - expected).norm() / expected.norm()))
    assert 0 < errors[0] < 2**-9
    assert errors[1] == 0


def test_the_audits_learner_passes_verification():
    rng = np.random.default_rng(0)
    sizes = {"observations": 3, "actions": 2, "rewards": 1, "next_observations": 3, "terminals": 1}
    data = TrainingData({name: rng.random((50, size)) for name, size in sizes.items()}, np.ones(50, bool))
    learner = CriticLearner(3, 2, 24, batch_size=16)
    execution = Execution("float16", compile=False)
    population = Population(
        learner, [Member(data, 0)], steps=2, stream=Stream.AUDIT, device=DEVICE, execution=execution
    )
    population.train()
    assert (population.backend_name, population.get_diverged_mask()) == ("triton", [False])
