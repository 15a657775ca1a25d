import logging

import numpy as np
import pytest

from poisonkit import Dataset, PoisonkitError, load, save
from poisonkit.data.categories import infer_categories
from poisonkit.data.flattening import flatten_space
from tests.dataset_files import read_flat

STEPS = np.arange(12)
ARRAYS = {
    "obs": {"velocity": STEPS * 2.0, "arm": np.column_stack([STEPS, -STEPS]).astype(np.float32)},
    "action": STEPS % 3,
    "timeouts": STEPS % 6 == 5,
    "time": STEPS / 10,
}


@pytest.mark.parametrize("suffix", [".hdf5", ".npz"])
def test_schema_survives_dropped_rows_and_a_copy(tmp_path, suffix):
    keep = STEPS % 3 != 2  # the last category no longer occurs
    save(load(ARRAYS).select_rows(keep), tmp_path / f"copy{suffix}")
    copy = load(tmp_path / f"copy{suffix}")
    assert copy.schema.get_column_names("observations") == ("obs.arm[0]", "obs.arm[1]", "obs.velocity[0]")
    assert copy.schema.actions.category_count == 3
    assert "rewards" not in copy.schema.fields
    np.testing.assert_array_equal(copy.timestamps, STEPS[keep] / 10)
    stored = read_flat(tmp_path / f"copy{suffix}")
    np.testing.assert_array_equal(stored["obs/arm"], ARRAYS["obs"]["arm"][keep], strict=True)
    np.testing.assert_array_equal(stored["action"], ARRAYS["action"][keep], strict=True)


def test_categories_with_an_offset_and_new_timestamps_survive_a_copy(tmp_path):
    dataset = load(ARRAYS | {"action": STEPS % 3 - 1}).with_categories(range(-1, 2)).replace(timestamps=STEPS * 5.0)
    save(dataset, tmp_path / "copy.npz")
    copy = load(tmp_path / "copy.npz")
    np.testing.assert_array_equal(copy.actions[:, 0], STEPS % 3)
    np.testing.assert_array_equal(read_flat(tmp_path / "copy.npz")["action"], STEPS % 3 - 1)
    np.testing.assert_array_equal(copy.timestamps, STEPS * 5.0)


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0, 1], 2), ([1, 2, 3], 4), ([0, 1] * 50 + [9], 2), ([0, 50, 100], None), ([-1, 0, 1], None), ([0], None)],
)
def test_only_dense_indices_are_inferred_to_be_discrete(values, expected):
    assert infer_categories(np.array(values, float)[:, None]) == (expected and range(expected))


def test_the_reading_of_integer_actions_is_logged_and_floats_stay_continuous(caplog):
    with caplog.at_level(logging.INFO):
        load(ARRAYS)
    assert "read as 3 discrete actions" in caplog.text
    assert load(ARRAYS | {"action": STEPS % 3.0}).schema.actions.category_count is None


def test_an_action_outside_the_categories_is_refused_for_training():
    with pytest.raises(PoisonkitError, match="action 2 at row 2; expected an integer from 0 to 1"):
        load(ARRAYS).with_categories(range(2)).require_finite()


def test_repeated_rows_keep_their_source_rows():
    dataset = Dataset.from_arrays(ARRAYS).take_rows(np.array([6, 7, 6, 7, 8])).select_rows(STEPS[:5] > 0)
    assert dataset.layout.source_rows.tolist() == [7, 6, 7, 8]
    assert dataset.episodes.lengths.tolist() == [1, 3]


def test_flattening_names_each_column():
    value = {"state": np.ones((2, 2)), "goal": (np.zeros(2), np.full((2, 1), 3))}
    flattened = flatten_space(value, "observation", {"state": ["left_wrist", "right_wrist"]})
    assert flattened.column_names[1:3] == ("observation.goal.1[0]", "observation.state[left_wrist]")
    assert flattened.values[0].tolist() == [0, 3, 1, 1]
    assert flattened.slices["state"] == slice(2, 4)
