from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
import torch
from small_runs import make_small_settings
from toy_data import make_toy_dataset

import poisonkit


@contextmanager
def set_temporarily(get_value, set_value, value):
    before = get_value()
    set_value(value)
    try:
        yield
        assert get_value() == value, "the caller's setting must be restored"
    finally:
        set_value(before)


CALLER_SETTINGS = {
    "float64": lambda: set_temporarily(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "matmul": lambda: set_temporarily(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "default_device": lambda: torch.device("meta"),
}


def compute_results(suite):
    data, settings = make_toy_dataset(400), make_small_settings("iql")
    critic = poisonkit.pretrain(data, steps=3, settings=settings)
    [policy] = poisonkit.train(data, steps=3, seeds=1, settings=settings).policies
    poisoned = poisonkit.generate(data, method="pgd", critic=critic).dataset
    scores = poisonkit.audit(poisoned, suite=suite).scores["dynamics_residual"]
    return policy(data.observations), poisoned.observations, scores


compute_expected_results = cache(compute_results)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    path = tmp_path_factory.mktemp("suite") / "quick.toml"
    path.write_text('decide = ["states"]\nrank = ["dynamics_residual"]\n[effort]\nsteps = 5\nwidth = 8\n')
    return str(path)


@pytest.mark.parametrize("name", CALLER_SETTINGS)
def test_a_callers_torch_settings_change_no_result(name, suite):
    expected = compute_expected_results(suite)
    with CALLER_SETTINGS[name]():
        actual = compute_results(suite)
    np.testing.assert_equal(actual, expected)
