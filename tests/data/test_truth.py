from pathlib import Path

import numpy as np
import pytest
from dataset_files import assert_holds, omit_keys, read_flat, write_flat
from toy_data import make_toy_arrays

from poisonkit.data.dataset import FIELDS
from poisonkit.data.formats.saving import save
from poisonkit.data.ground_truth import GroundTruth, get_truth_path
from poisonkit.data.sources.manifest import create_manifest
from poisonkit.data.sources.resolve import load
from poisonkit.errors import PoisonkitError

ARRAYS = make_toy_arrays(40, horizon=10, terminal_rate=0)


def poison_rows(source):
    """Change states in the middle, start and end of an episode, and a reward. Row 30 is chosen but unchanged."""
    states, next_states, rewards = source.observations.copy(), source.next_observations.copy(), source.rewards.copy()
    states[[4, 10, 19]] += 1
    next_states[[3, 18]] += 1
    rewards[25] = 7
    manifest = create_manifest("poisoned", source, {})
    poisoned = source.replace(observations=states, next_observations=next_states, rewards=rewards, manifest=manifest)
    return poisoned, GroundTruth.from_datasets(
        source, poisoned, {"observations": np.array([4, 10, 19]), "rewards": [25, 30]}
    )


@pytest.mark.parametrize(
    ("name", "missing"),
    [("out.hdf5", ""), ("out.npz", ""), ("out-v0", ""), ("out.hdf5", "next_observations"), ("out-v0", "timeouts")],
)
def test_the_source_is_restored_from_the_files(tmp_path, name, missing):
    source = load(omit_keys(ARRAYS, missing))
    poisoned, truth = poison_rows(source)
    save(poisoned, tmp_path / name, format="minari" if name == "out-v0" else None)
    truth.save(get_truth_path(tmp_path / name))

    truth = GroundTruth.load(get_truth_path(tmp_path / name))
    assert np.flatnonzero(truth.chosen).tolist() == [4, 10, 19, 25, 30]
    assert np.flatnonzero(truth.touched).tolist() == [3, 4, 10, 18, 19, 25]
    restored = truth.restore_source(load(tmp_path / name))
    assert_holds(restored, vars(source), FIELDS)
    assert restored.manifest is None


def test_other_data_is_refused():
    source = load(ARRAYS)
    poisoned, truth = poison_rows(source)
    for other in (source, poisoned.select_rows(np.arange(40) > 0)):
        with pytest.raises(PoisonkitError, match="does not belong"):
            truth.restore_source(other)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"truth_version": 3}, "later poisonkit"),
        ({"rewards_rows": np.array([99])}, "damaged"),
        ({"rewards_original": np.zeros(1)}, "damaged"),
        ({"touched": np.zeros(40, bool)}, "damaged"),
    ],
)
def test_an_altered_truth_is_refused(tmp_path, changes, message):
    poisoned, truth = poison_rows(load(ARRAYS))
    path = tmp_path / "out.truth.npz"
    truth.save(path)
    write_flat(path, read_flat(path) | changes)
    with pytest.raises(PoisonkitError, match=message):
        GroundTruth.load(path).restore_source(poisoned)


@pytest.mark.parametrize("name", ["data.npz", "data.hdf5"])
def test_a_dataset_is_not_a_truth(tmp_path, name):
    with pytest.raises(PoisonkitError, match="not a truth file"):
        GroundTruth.load(write_flat(tmp_path / name, ARRAYS))


def test_truth_path():
    names = [get_truth_path(Path("a") / name).name for name in ("x.hdf5", "x.npz", "x-v0", "rate0.5")]
    assert names == ["x.truth.npz", "x.truth.npz", "x-v0.truth.npz", "rate0.5.truth.npz"]
