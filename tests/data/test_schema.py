import pickle

import numpy as np
import pytest
from dataset_files import omit_keys
from toy_data import make_toy_arrays

from poisonkit import Dataset, PoisonkitError, load, save

COLUMN_NAMES = {"observations": ["cos", "sin", "velocity"], "actions": ["torque"]}


def test_columns_are_named_by_index_and_follow_the_arrays():
    dataset = load(make_toy_arrays(10, 3, 2))
    assert (dataset.schema.sizes, dataset.schema.actions.dtype) == ((3, 2), np.float32)
    assert dataset.schema.get_column_names("actions") == ("actions[0]", "actions[1]")
    assert dataset.schema.get_column_names("rewards") == ("rewards",)
    assert dataset.replace(actions=np.zeros((10, 5))).schema.sizes == (3, 5)


@pytest.mark.parametrize("missing", ["next_observations", "terminals", "timeouts"])
def test_fields_are_those_that_the_source_stores(missing):
    arrays = omit_keys(make_toy_arrays(60), missing)
    assert load(arrays).schema.fields == arrays.keys()


@pytest.mark.parametrize("name", ["copy.hdf5", "copy.npz", "copy-v0"])
def test_column_names_and_bounds_survive_a_copy(tmp_path, name):
    dataset = Dataset.from_arrays(make_toy_arrays(20, 3, 1), column_names=COLUMN_NAMES)
    dataset = dataset.replace(declared_bounds=(np.array([-3.0]), np.array([4.0])))
    save(dataset.select_rows(np.arange(20) != 4), tmp_path / name)
    schema = load(tmp_path / name).schema
    assert schema.get_column_names("next_observations")[2] == "next_observations[velocity]"
    assert schema.actions.column_names == ("torque",)
    assert np.array_equal(schema.actions.bounds, [[-3], [4]])


@pytest.mark.parametrize(
    ("column_names", "message"),
    [
        ({"actions": ["a"]}, "for actions; expected 2 distinct"),
        ({"actions": ["a", "a"]}, "expected 2 distinct"),
        ({"actions": ["a", "\x1b"]}, "printable"),
        ({"rewards": ["a"]}, "for 'rewards'; expected observations or actions"),
    ],
)
def test_invalid_column_names_are_refused(column_names, message):
    with pytest.raises(PoisonkitError, match=message):
        Dataset.from_arrays(make_toy_arrays(5), column_names=column_names)


def test_replace_changes_only_the_part_that_has_the_field():
    dataset = load(make_toy_arrays(10, 3, 1), env="Pendulum-v1").replace(kind="builtin", note="Simulated.")
    renamed = pickle.loads(pickle.dumps(dataset)).replace(name="renamed")
    assert (renamed.name, renamed.kind, renamed.note, renamed.task.time_limit) == (
        "renamed",
        "builtin",
        "Simulated.",
        200,
    )
    assert dataset.replace(name="renamed").task is dataset.task
    assert dataset.replace(declared_scores=(0, 1)).reference_scores == (0, 1)
    assert dataset.replace(rewards=-dataset.rewards).kind == "arrays"
