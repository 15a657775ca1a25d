"""A Dataset owns its arrays, and state fields of different dtypes still form trajectories."""

import copy
import tracemalloc

import numpy as np
import pytest
from dataset_files import omit_keys, write_flat
from toy_data import make_toy_arrays

from poisonkit import generate, load
from poisonkit.data.episodes import NO_ROW
from poisonkit.data.transition_arrays import ARRAY_FIELDS


def test_changing_the_callers_arrays_changes_no_dataset():
    arrays = make_toy_arrays(100)
    dataset = load(arrays)
    replaced = dataset.replace(rewards=arrays["rewards"])
    for values in arrays.values():
        values[:] = 0
    assert dataset.content_hash == replaced.content_hash == load(make_toy_arrays(100)).content_hash


@pytest.mark.parametrize("field", ARRAY_FIELDS)
def test_arrays_are_read_only(field):
    dataset = generate(make_toy_arrays(100), method="random").dataset
    for each in (dataset, copy.deepcopy(dataset), dataset.select_rows(np.arange(100) > 0)):
        with pytest.raises(ValueError, match="read-only"):
            getattr(each, field)[0] = 0


@pytest.mark.parametrize("name", ["data.hdf5", "data.npz"])
def test_loading_a_file_copies_no_state_array(name, tmp_path):
    arrays = make_toy_arrays(4000, 256)
    path = write_flat(tmp_path / name, arrays)
    tracemalloc.start()
    load(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2.5 * arrays["observations"].nbytes


@pytest.fixture(params=["observations", "next_observations"])
def mixed_arrays(request):
    arrays = make_toy_arrays(300, dtype=np.float64)
    return arrays | {request.param: arrays[request.param].astype(np.float32)}


def test_mixed_dtypes_link_rows(mixed_arrays):
    ends = (mixed_arrays["terminals"] | mixed_arrays["timeouts"])[:-1]
    dataset = load(omit_keys(mixed_arrays, "timeouts"))
    np.testing.assert_array_equal(dataset.linked[:-1], ~ends)
    np.testing.assert_array_equal(dataset.compute_row_links().following[:-1] == NO_ROW, ends)
    shuffled = load({key: values[::-1] for key, values in mixed_arrays.items()})
    assert (shuffled.compute_row_links().following != NO_ROW).sum() == (~ends).sum()


def test_mixed_dtypes_are_poisoned_along_trajectories_and_fit_minari(mixed_arrays, tmp_path):
    expected = generate(make_toy_arrays(300), method="random").truth.touched
    result = generate(mixed_arrays, method="random", out=tmp_path / "copy-v0", format="minari")
    np.testing.assert_array_equal(result.truth.touched, expected)
    assert (result.dataset.linked | result.dataset.episode_ends).all()
    assert result.truth.restore_source(load(tmp_path / "copy-v0")).content_hash == load(mixed_arrays).content_hash
