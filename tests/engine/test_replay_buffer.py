import numpy as np
import pytest
import torch

import poisonkit
from poisonkit.engine.counter_rng import CounterRng, create_member_keys
from poisonkit.engine.replay_buffer import ReplayBuffer, TrainingData, _plan_storage, compute_capacity
from poisonkit.rng import Stream


def sample_batch(sources):
    rng = CounterRng(create_member_keys(Stream.VICTIM, [0] * len(sources)), 0)
    return ReplayBuffer(sources, torch.device("cpu")).sample_batch(rng, 2000)


def test_each_member_samples_its_own_usable_rows():
    x = np.arange(20.0)
    changed = np.where(x == 3, 100, x)
    sources = [
        TrainingData({"x": x}, x >= 0),
        TrainingData({"x": changed}, x >= 0),
        TrainingData({"x": x[:7] + 50}, x[:7] != 2),
    ]
    plain, variant, short = sample_batch(sources)["x"]
    assert set(plain.tolist()) == set(x)
    assert torch.equal(variant, torch.where(plain == 3, 100, plain))
    assert set(short.tolist()) == {50, 51, 53, 54, 55, 56}


def test_columns_keep_their_shapes_and_their_rows():
    x = np.arange(10.0)
    batch = sample_batch([TrainingData({"one": x[:, None], "flat": -x, "wide": np.outer(x, [2, 3])}, x >= 0)])
    assert [tuple(part.shape) for part in batch.values()] == [(1, 2000, 1), (1, 2000), (1, 2000, 2)]
    assert torch.equal(batch["wide"][..., 1], -3 * batch["flat"])


def test_a_variant_stores_only_its_changed_rows():
    x = np.arange(1000.0)
    stored, _ = _plan_storage([TrainingData({"x": x}, x >= 0), TrainingData({"x": np.where(x < 10, -1, x)}, x >= 0)])
    assert [len(rows) for rows in stored] == [1000, 10]


@pytest.mark.parametrize("row_count", [1, 300, 2**21 + 1, 10**7])
@pytest.mark.parametrize("width", [1, 42, 6004])
def test_unused_capacity_is_at_most_512_mib_or_a_quarter(row_count, width):
    assert 0 <= compute_capacity(row_count, width) - row_count <= max(2**27 / width, row_count / 4)


def test_300_rows_of_3000_observations_train():
    rng = np.random.default_rng(0)
    states, ends = rng.normal(size=(301, 3000)), np.arange(300) % 100 == 99
    arrays = {"observations": states[:-1], "next_observations": states[1:], "actions": np.tanh(states[:-1, :2])}
    arrays |= {"rewards": states[1:, 0], "terminals": ends}
    [policy] = poisonkit.train(arrays, steps=2, seeds=1, settings={"hidden": [8]}).policies
    assert policy(states[0]).shape == (2,)
