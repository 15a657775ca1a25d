import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from small_runs import flatten_weights, make_small_run, make_small_settings, run_training
from toy_data import make_toy_dataset

import poisonkit
from poisonkit.engine import execution
from poisonkit.engine.execution import Execution, find_device
from poisonkit.errors import PoisonkitError


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_step_matches_eager_step(caplog):
    runs = [make_small_run(make_toy_dataset(200), "riql", steps=20, seed=seed, sam=0.1) for seed in range(2)]
    torch.testing.assert_close(
        flatten_weights(run_training(*runs, compile=True), 1),
        flatten_weights(run_training(*runs), 1),
        atol=1e-5,
        rtol=0,
    )
    assert "without compilation" not in caplog.text


def test_training_without_a_compiler_falls_back_to_eager_mode(tmp_path):
    script = (
        "import torch; from small_runs import *; from toy_data import *\n"
        "run = make_small_run(make_toy_dataset(100), 'bc')\n"
        "training = run_training(run, compile=True)\n"
        "assert training.execution_record['compile'] is False\n"
        "assert torch.equal(flatten_weights(training), flatten_weights(run_training(run)))"
    )
    bare = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    tests_directory = Path(__file__).parents[1]
    process = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | bare, cwd=tests_directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "Training without compilation" in process.stderr


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_only_long_runs_are_compiled(precision):
    assert not Execution(precision).resolve_defaults("cpu", 2_000, 1).compile
    assert Execution(precision).resolve_defaults("cpu", 10_000, 6).compile
    assert not Execution(precision, compile=False).resolve_defaults("cpu", 10**6, 6).compile


@pytest.mark.parametrize(
    ("overrides", "expected_precision"), [({}, "float32"), ({"precision": "bfloat16"}, "bfloat16")]
)
def test_bfloat16_is_used_only_when_requested(overrides, expected_precision):
    settings = make_small_settings("iql") | overrides
    [run] = poisonkit.train(make_toy_dataset(50), steps=1, seeds=1, settings=settings, device="cpu").summary["runs"]
    assert run["execution"]["precision"] == expected_precision


def test_bfloat16_rounds_differently_and_keeps_float32_weights():
    run = make_small_run(make_toy_dataset(200), steps=20)
    low, full = flatten_weights(run_training(run, precision="bfloat16")), flatten_weights(run_training(run))
    assert low.dtype == torch.float32
    assert 0 < (low - full).abs().mean() < 1e-4


@pytest.mark.parametrize("name", ["tpu", "cuda:99", "cuda:x", ""])
def test_error_names_an_invalid_device(name):
    with pytest.raises(PoisonkitError, match=repr(name)):
        find_device(name)


def test_a_gpu_that_pytorch_has_no_kernels_for_is_not_used(monkeypatch, caplog):
    def raise_kernel_error(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available\nadvice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    monkeypatch.setattr(execution, "_find_default_device", execution._find_default_device.__wrapped__)
    assert find_device().type == "cpu"
    assert "no kernel image" in caplog.text
    with pytest.raises(PoisonkitError, match=r"no kernel image is available\). Use --device cpu"):
        find_device("cuda")


def test_float16_without_a_supported_gpu_runs_and_records_float32():
    rounding = run_training(make_small_run(make_toy_dataset(100), "bc"), precision="float16").execution_record
    assert (rounding["precision"], rounding["backend"]) == ("float32", "pytorch")


def test_each_precision_has_its_own_run_name():
    names = [str(Execution(precision).run_name_fields) for precision in ("auto", "float32", "float16", "bfloat16")]
    assert len(set(names)) == 4
