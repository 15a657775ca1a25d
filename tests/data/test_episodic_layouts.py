"""What is particular to each format that stores whole episodes. LeRobot has its own file."""

import json
import zipfile

import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dataset_files import read_flat, write_flat
from episode_files import (
    make_episode_arrays,
    write_d3rlpy,
    write_imitation_npz,
    write_maniskill,
    write_minari_spaces,
    write_ogbench,
    write_rllib,
    write_robomimic,
    write_stable_baselines,
)

from poisonkit import PoisonkitError, generate, load, save
from poisonkit.data.formats.minari.writer import add_final_states

ARRAYS = make_episode_arrays()  # episodes start at rows 0, 6, 10, 16 and 18
KEPT_ROWS = ~np.isin(np.arange(24), [6, 7, 8, 9, 12])  # drops episode 1 and cuts episode 2


def test_robomimic_dones_are_no_boundaries_and_survive_a_copy(tmp_path):
    path = write_robomimic(tmp_path, ARRAYS)
    with h5py.File(path, "a") as file:
        file["data/demo_1/dones"][...] = [0, 1, 1, 1]
    dataset = load(path)
    assert (dataset.episodes.lengths.tolist(), dataset.terminals[6:10].tolist()) == ([6, 4, 6, 2, 6], [0, 0, 0, 1])
    assert dataset.schema.get_column_names("observations") == ("obs.eef[0]", "obs.object[0]", "obs.object[1]")
    save(dataset, tmp_path / "copy.hdf5")
    np.testing.assert_equal(read_flat(tmp_path / "copy.hdf5"), read_flat(path))


def test_robomimic_demonstrations_are_ordered_by_number(tmp_path):
    arrays = make_episode_arrays([2] * 12)
    np.testing.assert_array_equal(load(write_robomimic(tmp_path, arrays)).actions, arrays["actions"])


def test_a_robomimic_copy_updates_masks_and_counts_and_keeps_images(tmp_path):
    save(load(write_robomimic(tmp_path, ARRAYS)).select_rows(KEPT_ROWS), tmp_path / "copy.hdf5")
    with h5py.File(tmp_path / "copy.hdf5") as file:
        assert file["mask/train"][:].tolist() == [b"demo_0", b"demo_1", b"demo_2", b"demo_4"]
        assert (file["mask/valid"][:].tolist(), file["data"].attrs["total"]) == ([b"demo_3"], 19)
        assert dict(file["data/demo_2"].attrs) == {"num_samples": 3, "model_file": "<mujoco 2/>"}
        image = file["data/demo_2/obs/image"]
        assert (image[:, 0, 0, 0].tolist(), image.dtype, image.compression) == ([13, 14, 15], np.uint8, "gzip")


def test_images_are_not_read(tmp_path):
    path = write_robomimic(tmp_path, ARRAYS)
    with h5py.File(path, "a") as file:
        file["data/demo_0/obs/image"].id.write_direct_chunk((0, 0, 0, 0), b"not gzip data")
    assert load(path).layout.notes[-1] == "Images and video are not audited: 'next_obs/image', 'obs/image'."
    with pytest.raises(PoisonkitError, match=r"no observations that are vectors.*not audited.*\n.*--map"):
        load(path, column_map={"observations": "obs/image"})


def test_a_column_map_selects_keys_and_a_copy_remembers_it(tmp_path):
    path = write_robomimic(tmp_path, ARRAYS)
    generate(
        path, method="random", out=tmp_path / "copy.hdf5", column_map={"observations": "obs/obj*"}, drop_keys=["states"]
    )
    copy, source_keys, keys = load(tmp_path / "copy.hdf5"), read_flat(path), read_flat(tmp_path / "copy.hdf5")
    assert (copy.schema.sizes, "next_observations" in copy.schema.fields) == ((2, 2), True)
    assert source_keys.keys() - keys.keys() == {f"data/demo_{number}/states" for number in range(5)}
    np.testing.assert_array_equal(keys["data/demo_0/obs/eef"], source_keys["data/demo_0/obs/eef"])


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("actions", None, "Episode 3 of demo.hdf5 has no actions"),
        ("rewards", None, "Episode 3 of demo.hdf5 has no rewards"),
        ("rewards", np.zeros(7), "Episode 3 of demo.hdf5 has 7 rewards for 2 steps"),
        ("obs/eef", np.zeros((2, 5)), r"Episode 3 of demo.hdf5 has shape \(2, 5\) for obs/eef"),
        ("obs/eef", h5py.ExternalLink("other.hdf5", "eef"), "an external link"),
    ],
)
def test_an_inconsistent_episode_is_named(key, values, message, tmp_path):
    with h5py.File(path := write_robomimic(tmp_path, ARRAYS), "a") as file:
        del file["data/demo_3"][key]
        if values is not None:
            file["data/demo_3"][key] = values
    with pytest.raises(PoisonkitError, match=message):
        load(path)


def test_a_maniskill_copy_has_its_own_json_file(tmp_path):
    source = write_maniskill(tmp_path, ARRAYS)
    save(load(source).select_rows(KEPT_ROWS), tmp_path / "copy.h5")
    index = json.loads((tmp_path / "copy.json").read_text())
    assert index["env_info"] == {"env_id": "PickCube-v1"}
    expected = [(0, 100, 6), (1, 102, 2), (2, 102, 3), (3, 103, 2), (4, 104, 6)]
    assert [tuple(entry.values()) for entry in index["episodes"]] == expected
    with pytest.raises(PoisonkitError, match=r"would replace .*trajectory.state.json"):
        save(load(source), source.with_suffix(".hdf5"), force=True)
    source.with_suffix(".json").write_text(json.dumps({"episodes": index["episodes"][:4]}))
    with pytest.raises(PoisonkitError, match=r"Only one of .* has the episode 4"):
        load(source)


def test_d3rlpy_floats_with_integer_values_are_discrete_and_its_episode_count_is_checked(tmp_path):
    path = write_d3rlpy(tmp_path, ARRAYS | {"actions": np.arange(24, dtype=np.float32)[:, None] % 2})
    assert load(path).categories == range(2)
    with h5py.File(path, "a") as file:
        file["num_episodes"][()] = 6
    with pytest.raises(PoisonkitError, match="holds 5 episodes but its num_episodes is 6"):
        load(path)


@pytest.mark.parametrize(
    ("flags", "other_keys", "expected"),
    [
        ([0, 0, 1, 0, 0, 1], [], ("ogbench", 4, 0)),
        ([0, 1, 0, 0, 0, 1], ["qpos", "qvel"], ("ogbench", 4, 0)),
        ([0, 1, 0, 0, 0, 1], [], ("npz", 6, 2)),
        ([0, 0, 1, 0, 0, 1], ["rewards"], ("npz", 6, 2)),
        ([0, 0, 1, 0, 0, 1], ["qpos", "qvel", "timeouts"], ("npz", 6, 2)),
    ],
)
def test_ogbench_is_told_from_d4rl_by_its_keys_and_lengths(flags, other_keys, expected, tmp_path):
    arrays = {"observations": np.arange(6.0), "actions": np.linspace(0, 1, 6), "terminals": np.array(flags, bool)}
    dataset = load(write_flat(tmp_path / "data.npz", arrays | dict.fromkeys(other_keys, np.zeros(6))))
    assert (dataset.layout.format, len(dataset), dataset.terminals.sum()) == expected


def test_what_a_format_cannot_store_is_refused(tmp_path):
    dataset = load(write_ogbench(tmp_path, ARRAYS))
    for changed, message in [
        (dataset.replace(rewards=ARRAYS["rewards"]), "no key for rewards"),
        (dataset.replace(terminals=ARRAYS["terminals"]), "no key for terminals"),
        (dataset.replace(observations=dataset.observations + 1), "row 0 is not the state of row 1"),
        (load(ARRAYS), "only copies of a source in that format"),
    ]:
        with pytest.raises(PoisonkitError, match=message):
            save(changed, tmp_path / "copy.npz", format="ogbench")


@pytest.mark.parametrize(
    ("lengths", "expected"), [([4, 4], [0, 0]), ([4, 2, 4], [1, 1, 1]), ([4, 2, 4, 4], [0, 1, 0, 0])]
)
def test_a_done_flag_is_a_timeout_only_at_an_evident_time_limit(lengths, expected, tmp_path):
    dataset = load(write_stable_baselines(tmp_path, make_episode_arrays(lengths)))
    assert dataset.terminals[dataset.episodes.last_rows].tolist() == expected


def test_a_stable_baselines_copy_has_new_starts_and_returns(tmp_path):
    save(load(write_stable_baselines(tmp_path, ARRAYS)).select_rows(KEPT_ROWS), tmp_path / "copy.npz")
    copy = read_flat(tmp_path / "copy.npz")
    assert np.flatnonzero(copy["episode_starts"]).tolist() == [0, 6, 8, 11, 13]
    assert copy["episode_returns"][1:3] == pytest.approx(
        [ARRAYS["rewards"][10:12].sum(), ARRAYS["rewards"][13:16].sum()]
    )


def test_pickled_infos_are_copied_as_bytes_and_pickled_observations_are_refused(tmp_path, monkeypatch):
    path = write_imitation_npz(tmp_path, ARRAYS)
    monkeypatch.setattr("pickle.load", pytest.fail)
    save(load(path), tmp_path / "copy.npz")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "copy.npz") as copy:
        assert copy.read("infos.npy") == source.read("infos.npy")
    np.savez(path, obs=np.array([{}, {}]), acts=[0.5], terminal=[True], indices=[])
    with pytest.raises(PoisonkitError, match=r"pickled objects in 'obs'.*numpy.savez"):
        load(path)


def test_one_rllib_file_is_copied_with_an_id_for_each_part(tmp_path):
    pq.write_table(table := pq.read_table(write_rllib(tmp_path, ARRAYS)), tmp_path / "steps.parquet")
    save(load(tmp_path / "steps.parquet").select_rows(KEPT_ROWS), tmp_path / "copy.parquet")
    copy = pq.read_table(tmp_path / "copy.parquet")
    assert (copy.schema, copy["eps_id"].unique().to_pylist()) == (table.schema, ["id0", "id2", "id2-1", "id3", "id4"])
    assert np.flatnonzero(copy["truncateds"]).tolist() == [5, 7, 10, 18]


def test_rllib_images_are_carried_and_pickled_columns_are_refused(tmp_path):
    table = pq.read_table(write_rllib(tmp_path, ARRAYS)).sort_by("row")
    pixels = pa.array(list(np.arange(24, dtype=np.uint8).repeat(1024).reshape(24, -1)))
    for key in ("obs", "new_obs"):
        struct = pa.StructArray.from_arrays([pixels, table[key].combine_chunks()], ["pixels", "state"])
        table = table.drop_columns(key).append_column(key, struct)
    pq.write_table(table, path := tmp_path / "steps.parquet")
    assert load(path).layout.notes == ("Images and video are not audited: 'new_obs/pixels', 'obs/pixels'.",)
    save(load(path).select_rows(KEPT_ROWS), tmp_path / "copy.parquet")
    assert pq.read_table(tmp_path / "copy.parquet")["obs"].equals(table["obs"].filter(KEPT_ROWS))
    pq.write_table(table.drop_columns("obs").append_column("obs", pa.array(["BCJNGGhA"] * 24)), path)
    with pytest.raises(PoisonkitError, match=r"pickled values in 'obs'.*output_compress_columns=\[\]"):
        load(path)


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_minari_opens_a_copy_with_its_spaces_and_unchanged_images(storage, tmp_path):
    source = write_minari_spaces(tmp_path, make_episode_arrays(is_discrete=True), storage)
    dataset = load(source)
    assert dataset.column_names["observations"] == (
        "observations.goal[0]",
        *(f"observations.rest.0[{i}]" for i in (0, 1)),
    )
    save(dataset.replace(rewards=-dataset.rewards).select_rows(KEPT_ROWS), tmp_path / "copy-v0")
    original, copy = (minari.MinariDataset(path / "data") for path in (source, tmp_path / "copy-v0"))
    assert (copy.storage.FORMAT, copy.total_steps, copy.observation_space) == (storage, 19, original.observation_space)
    np.testing.assert_array_equal(copy[2].observations["pixels"], original[2].observations["pixels"][3:])
    np.testing.assert_array_equal(copy[2].rewards, -original[2].rewards[3:], strict=True)
    np.testing.assert_array_equal(copy[2].actions, original[2].actions[3:], strict=True)
    assert [attributes.get("seed") for attributes in copy.storage.get_episode_metadata(range(4))] == [0, 2, None, 3]


def test_a_table_becomes_minari_with_discrete_actions_timestamps_and_final_states(tmp_path):
    arrays = make_episode_arrays(is_discrete=True) | {"timestamps": np.arange(24) / 10}
    del arrays["next_observations"]
    save(add_final_states(load(arrays)), tmp_path / "copy-v0")
    opened, copy = minari.MinariDataset(tmp_path / "copy-v0" / "data"), load(tmp_path / "copy-v0")
    assert (opened.action_space.n, [len(episode) for episode in opened]) == (3, [5, 4, 5, 2, 5])
    np.testing.assert_array_equal(opened[0].observations, arrays["observations"][:6])
    np.testing.assert_array_equal(copy.timestamps, np.delete(arrays["timestamps"], [5, 15, 23]))
