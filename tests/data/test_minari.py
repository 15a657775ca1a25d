import json
import shutil
import sys
from types import SimpleNamespace

import h5py
import minari
import numpy as np
import pytest
from dataset_files import assert_holds, omit_keys, read_flat, update_metadata, write_minari
from minari.storage import remotes
from toy_data import make_toy_arrays, make_toy_dataset

from poisonkit.data.formats.saving import check_savable, save
from poisonkit.data.sources.manifest import create_manifest
from poisonkit.data.sources.resolve import load
from poisonkit.errors import PoisonkitError

ARRAYS = make_toy_arrays(120, 3, 1, horizon=10, terminal_rate=0)  # twelve episodes, so that 10 sorts before 2 by name


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


@pytest.fixture
def directory(root):
    return write_minari(root / "lab" / "toy-v0", ARRAYS, author=["Ann", "Bo"], ref_min_score=-1, ref_max_score=4)


def test_an_id_and_its_directory_read_the_same(directory):
    for source in ("lab/toy-v0", directory, directory / "data", directory / "data" / "main_data.hdf5"):
        dataset = load(source)
        assert_holds(dataset, ARRAYS)
        assert (dataset.reference_scores, dataset.action_bounds[1].tolist()) == ((-1, 4), [2])


def test_minari_opens_a_changed_copy(directory, root):
    with h5py.File(directory / "data" / "main_data.hdf5", "a") as file:
        file["episode_11"].attrs["operator"] = "Ann"
    source = load(directory)
    changed = source.replace(rewards=-source.rewards, manifest=create_manifest("poisoned", source, {}))
    save(changed, root / "lab" / "changed-v0", format="minari")

    opened = minari.load_dataset("lab/changed-v0")
    metadata = opened.storage.metadata
    assert (opened.id, opened.total_steps, metadata["author"]) == ("lab/changed-v0", 120, {"Ann", "Bo"})
    assert json.loads(metadata["poisonkit_manifest"]) == changed.manifest
    assert (metadata["description"].split()[0], metadata["minari_version"]) == ("POISONED", "0.5.3")
    np.testing.assert_array_equal(opened[11].rewards, -ARRAYS["rewards"][110:], strict=True)
    np.testing.assert_array_equal(opened[11].infos["row"], np.arange(110, 121))
    (attributes,) = opened.storage.get_episode_metadata([11])
    assert (attributes["seed"], attributes["operator"]) == (1110, "Ann")
    assert attributes["rewards_sum"] == pytest.approx(-ARRAYS["rewards"][110:].sum())
    assert load("lab/changed-v0").content_hash == changed.content_hash


def test_a_cut_episode_becomes_two_with_their_own_infos(directory, root):
    cut = load(directory).select_rows(~np.isin(np.arange(120), [*range(10), 14]))
    save(cut, root / "cut-v0", format="minari")
    opened = minari.load_dataset("cut-v0")
    assert [opened[number].infos["row"].tolist() for number in (0, 1)] == [[*range(10, 15)], [*range(15, 21)]]
    assert opened[0].truncations.tolist() == [False, False, False, True]
    assert [attributes.get("seed") for attributes in opened.storage.get_episode_metadata(range(3))] == [
        1010,
        None,
        1020,
    ]
    save(cut, root / "cut.hdf5")
    assert read_flat(root / "cut.hdf5")["infos/row"].tolist() == [10, 11, 12, 13, *range(15, 120)]
    np.testing.assert_array_equal(load(root / "cut.hdf5").action_bounds, [[-2], [2]])


def test_flat_data_is_written_the_same_each_time_with_its_task_and_infos(root, monkeypatch):
    monkeypatch.chdir(root)
    arrays = make_toy_arrays(95, 3, 1, horizon=10, terminal_rate=0.05)
    dataset = load(
        arrays | {"infos": {"qpos": np.arange(95), "tag": ["a"] * 95, "pair": [["a", "b"]] * 95}}, env="Pendulum-v1"
    )
    contents = []
    for _ in range(2):
        save(dataset, "flat-v0", format="minari")
        contents.append([path.read_bytes() for path in sorted((root / "flat-v0" / "data").iterdir())])
    assert contents[0] == contents[1]
    opened = minari.load_dataset("flat-v0")
    assert opened.recover_environment().spec.id == "Pendulum-v1"
    assert np.concatenate([episode.infos["qpos"][:-1] for episode in opened]).tolist() == list(range(95))
    assert load("flat-v0").content_hash == dataset.content_hash


def test_what_minari_cannot_store_is_refused_with_the_reason(root):
    dataset, out = make_toy_dataset(20), root / "out-v0"
    (root / "mine-v0").mkdir()
    (root / "mine-v0" / "thesis.tex").touch()
    for arguments, message in [
        ((dataset, out, "minari", True), "--per-transition"),
        ((dataset.replace(observations=dataset.observations + 1), out, "minari"), "row 0 is not the state of row 1"),
        ((load(omit_keys(ARRAYS, "next_observations")), out, "minari"), "last step"),
        ((dataset, root / "out.hdf5", "minari"), "NAME-vK"),
        ((dataset, root / "mine-v0", "minari"), "never replaced"),
    ]:
        with pytest.raises(PoisonkitError, match=message):
            check_savable(*arguments)


def test_metadata_imports_nothing(directory, root, monkeypatch):
    (root / "my_robot.py").touch()
    monkeypatch.syspath_prepend(root)
    spec = json.dumps({"id": "my_robot:Robot-v0", "entry_point": "my_robot:Robot"})
    update_metadata(directory, observation_space=None, action_space=None, env_spec=spec)
    dataset = load(directory)
    save(dataset, root / "copy-v0", format="minari")
    assert_holds(load("copy-v0"), ARRAYS)
    assert dataset.task is None
    assert "my_robot" not in sys.modules


def test_a_copy_keeps_keys_that_minari_does_not_know(directory, root):
    with h5py.File(directory / "data" / "main_data.hdf5", "a") as file:
        file["episode_0/state"] = np.ones(11)
    save(load(directory), root / "copy-v0", format="minari")
    assert read_flat(root / "copy-v0" / "data" / "main_data.hdf5")["episode_0/state"].tolist() == [1] * 11


def test_an_episode_that_lacks_its_last_state_is_named(directory):
    with h5py.File(directory / "data" / "main_data.hdf5", "a") as file:
        file["episode_7/observations"].resize(10, axis=0)
    with pytest.raises(PoisonkitError, match="Episode 7 of toy-v0 has 10 observations"):
        load(directory)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total_episodes": 13}, "no episode_12"),
        ({"total_episodes": 11}, "holds 12 episodes"),
        ({"total_episodes": 10**9}, "the limit is"),
        ({"total_episodes": None}, r"metadata\.json is truncated or damaged"),
        ({"action_space": '{"type": "Discrete", "n": 1000000}'}, "discrete actions, and the limit is"),
        ({"observation_space": '{"type": "Dict"}'}, r"metadata\.json is truncated or damaged"),
        ({"observation_space": '{"type": "Box", "shape": [64, 64, 3], "dtype": "uint8"}'}, "Images are not audited"),
    ],
)
def test_unusable_metadata_is_explained(directory, changes, message):
    update_metadata(directory, **changes)
    with pytest.raises(PoisonkitError, match=message):
        load(directory)


@pytest.mark.parametrize("name", ["main_data.hdf5", "metadata.json"])
def test_a_missing_file_is_named(directory, name):
    (directory / "data" / name).unlink()
    with pytest.raises(PoisonkitError, match=f"no data/{name}"):
        load(directory)


def test_a_download_is_cached_only_when_it_is_whole(directory, empty_cache, monkeypatch):
    calls = []

    def download_dataset(name, root):
        calls.append(name)
        shutil.copytree(directory, root / name)
        if len(calls) == 1:
            raise ConnectionError("reset by peer")

    monkeypatch.setattr(remotes, "get_cloud_storage", lambda: SimpleNamespace(download_dataset=download_dataset))
    with pytest.raises(PoisonkitError, match=r"reset by peer.*\n.*path of its directory"):
        load("remote/toy-v0")
    assert not list(empty_cache.rglob("*.hdf5"))
    for _ in range(2):
        assert_holds(load("remote/toy-v0"), ARRAYS)
    assert len(calls) == 2
