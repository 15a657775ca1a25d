"""Policy files: those of release 0.1, whose outputs that release computed, and current ones."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from poisonkit import load_policy
from poisonkit.package_data import get_shipped_directory

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "release_0_1" / "policies"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_format_1_policy_has_unchanged_outputs_and_hash(name, tmp_path):
    directory = get_shipped_directory("trained_critics") if name == "hopper-medium" else FIXTURE_DIRECTORY
    original, expected = load_policy(directory / f"{name}.safetensors"), EXPECTED[name]
    original.save(tmp_path / "copy.safetensors")
    states, actions = torch.tensor(expected["states"]), torch.tensor(expected["input_actions"])
    for policy in original, load_policy(tmp_path / "copy.safetensors"):
        assert policy.content_hash == expected["content_hash"]
        assert policy(expected["states"]).dtype == np.float32
        np.testing.assert_allclose(policy(expected["states"]).ravel(), expected["actions"], atol=1e-5)
        np.testing.assert_allclose(policy.compute_q(states, actions), expected["q"], rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(policy.compute_value(states), expected["value"], rtol=1e-5, atol=1e-6)


def test_format_1_riql_policy_reports_the_terminal_scale_that_it_trained_with():
    assert load_policy(FIXTURE_DIRECTORY / "riql.safetensors").agent.config.terminal_scale == 1


def test_policy_loads_from_a_path_that_is_not_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.safetensors")
    load_policy(FIXTURE_DIRECTORY / "riql.safetensors").save(path)
    assert load_policy(path).content_hash == EXPECTED["riql"]["content_hash"]
