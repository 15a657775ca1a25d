import dataclasses
from pathlib import Path

import numpy as np
import pytest
from toy_data import make_toy_dataset

import poisonkit
from poisonkit.data.patch import Patch, PatchMismatchError

RELEASE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "release_0_1" / "output_directories"


@pytest.fixture
def datasets():
    base = make_toy_dataset(20)
    return base, base.replace(rewards=np.where(np.isin(np.arange(20), [3, 7]), np.float32(5), base.rewards))


def test_saved_patch_holds_the_changed_rows_and_rebuilds_the_result(datasets, tmp_path):
    Patch.from_datasets(*datasets).save(tmp_path / "patch.npz")
    patch = Patch.load(tmp_path / "patch.npz")
    assert {field: values.tolist() for field, values in patch.values.items()} == {"rewards": [5, 5]}
    assert np.flatnonzero(patch.mask_changed_rows(20)).tolist() == [3, 7]
    np.testing.assert_array_equal(patch.apply(datasets[0]).rewards, datasets[1].rewards)


def test_other_base_and_damaged_patch_are_refused(datasets):
    base, result = datasets
    patch = Patch.from_datasets(base, result)
    damaged = [dataclasses.replace(patch, rows={"rewards": np.array(rows)}) for rows in ([3, 8], [3, 20], [3])]
    for each, dataset in [(patch, result), *((each, base) for each in damaged)]:
        with pytest.raises(PatchMismatchError, match="content hashes differ"):
            each.apply(dataset)


def test_release_0_1_variant_opens():
    [path] = RELEASE_DIRECTORY.glob("study/data/*.npz")
    patch, base = Patch.load(path), poisonkit.load(RELEASE_DIRECTORY / "toy.npz")
    with np.load(path) as stored:
        assert patch.apply(base).content_hash == stored["source_hash"]
        np.testing.assert_array_equal(patch.mask_changed_rows(len(base)), stored["touched"])
