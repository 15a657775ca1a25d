import h5py
import numpy as np
import pytest
from dataset_files import assert_same_arrays, omit_keys, read_flat, write_flat
from toy_data import make_toy_arrays, make_toy_dataset

from poisonkit.data.formats.registry import get_default_suffix
from poisonkit.data.formats.saving import check_savable, save
from poisonkit.data.sources.resolve import load
from poisonkit.errors import PoisonkitError


@pytest.fixture
def source(tmp_path):
    """Like a D4RL file, with what else HDF5 allows."""
    path = write_flat(tmp_path / "source.hdf5", make_toy_arrays(256), compress=True)
    with h5py.File(path, "a") as file:
        file["metadata/algorithm"] = "SAC"
        file["metadata/policy/weight"] = np.ones((256, 4))
        file["infos/label"] = [f"räd {row}" for row in range(256)]
        file["alias"], file["twin"] = h5py.SoftLink("/infos/label"), file["metadata"]
        file.attrs["author"], file["infos"].attrs["rate"], file["rewards"].attrs["unit"] = "me", np.float32(2), "m/s"
    return path


def test_everything_in_an_hdf5_source_is_kept(source, tmp_path):
    keep = np.arange(256) != 1
    save(load(source).select_rows(keep), tmp_path / "out.hdf5")
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert file["metadata/algorithm"][()] == b"SAC"
        assert file["twin/policy/weight"].shape == (256, 4)
        assert file["alias"].asstr()[:2].tolist() == ["räd 0", "räd 2"]
        assert (file.attrs["author"], file["infos"].attrs["rate"], file["rewards"].attrs["unit"]) == ("me", 2, "m/s")
        assert (file["rewards"].compression, file["rewards"].shape) == ("gzip", (255,))


def test_text_survives_a_change_of_format(source, tmp_path):
    save(load(source), tmp_path / "out.npz")
    assert read_flat(tmp_path / "out.npz")["infos/label"][1].decode() == "räd 1"
    save(load(make_toy_arrays(2) | {"robot": "räd", "tags": ["a", "b"]}), tmp_path / "out.hdf5")
    assert read_flat(tmp_path / "out.hdf5")["robot"].item().decode() == "räd"


def test_a_replaced_column_is_written(source, tmp_path):
    dataset = load(source)
    rewards = dataset.rewards.copy()
    rewards[5] = 99
    save(dataset.replace(rewards=rewards), tmp_path / "out.hdf5")
    assert read_flat(tmp_path / "out.hdf5")["rewards"][5] == 99


def test_a_type_is_widened_only_when_it_must_be(tmp_path):
    dataset = load(make_toy_arrays(20) | {"rewards": np.ones(20, np.int8)})
    for scale, dtype in ((2, np.int8), (0.5, np.float64), (1000, np.float64)):
        save(dataset.replace(rewards=dataset.rewards * scale), tmp_path / "out.npz")
        np.testing.assert_array_equal(
            read_flat(tmp_path / "out.npz")["rewards"], np.full(20, scale, dtype), strict=True
        )


def test_a_pickled_extra_is_left_out_with_a_notice(tmp_path, caplog):
    arrays = make_toy_arrays(20)
    dataset = load(write_flat(tmp_path / "in.npz", arrays | {"infos": np.array([{}] * 20)}))
    save(dataset, tmp_path / f"out{get_default_suffix(str(dataset.path))}")
    assert_same_arrays(read_flat(tmp_path / "out.npz"), arrays)
    assert "'infos'" in caplog.text


def test_the_source_is_never_overwritten_nor_used_once_changed(source, tmp_path):
    dataset = load(source)
    with pytest.raises(PoisonkitError, match="would change the input"):
        save(dataset, source)
    write_flat(source, make_toy_arrays(10))
    with pytest.raises(PoisonkitError, match="has changed"):
        save(dataset, tmp_path / "out.hdf5")
    assert list(tmp_path.iterdir()) == [source]


def test_replacing_the_row_count_cannot_misalign_extra_keys(source, tmp_path):
    shorter = load(source).replace(**make_toy_arrays(9), has_next=np.ones(9, bool))
    with pytest.raises(PoisonkitError, match="select_rows"):
        save(shorter, tmp_path / "out.hdf5")


def test_a_change_that_the_layout_cannot_hold_is_refused(tmp_path):
    dataset = load(omit_keys(make_toy_arrays(20), "next_observations"))
    with pytest.raises(PoisonkitError, match="stores no next_observations"):
        check_savable(dataset, tmp_path / "out.hdf5", None, True)
    with pytest.raises(PoisonkitError, match="stores no next_observations"):
        save(dataset.replace(observations=dataset.observations + 1), tmp_path / "out.hdf5")


@pytest.mark.parametrize(("name", "format"), [("out.hdf5", None), ("out.npz", None), ("out-v0", "minari")])
def test_the_task_and_note_round_trip(tmp_path, name, format):
    save(make_toy_dataset(20, 11, 3, env="Hopper-v5").replace(note="Not D4RL."), tmp_path / name, format=format)
    loaded = load(tmp_path / name)
    assert (loaded.env, loaded.note, loaded.path) == ("Hopper-v5", "Not D4RL.", tmp_path / name)
    assert load(tmp_path / name, env="Hopper-v4").env == "Hopper-v4"


@pytest.mark.parametrize(("name", "format"), [("out.hdf5", None), ("out.npz", None), ("out-v0", "minari")])
def test_running_out_of_space_leaves_nothing(source, tmp_path, name, format):
    resource = pytest.importorskip("resource")
    dataset, before = load(source), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(PoisonkitError, match="free space"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (6000, before[1]))
            save(dataset.replace(actions=-dataset.actions), tmp_path / name, format=format)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
def test_episode_lengths_follow_dropped_rows(tmp_path, suffix):
    arrays = make_toy_arrays(20, horizon=10, terminal_rate=0) | {"episode_lengths": np.array([10, 10])}
    save(load(arrays), tmp_path / f"whole{suffix}")
    save(load(tmp_path / f"whole{suffix}").select_rows(np.arange(20) != 3), tmp_path / f"cut{suffix}")
    with (np.load if suffix == ".npz" else h5py.File)(tmp_path / f"cut{suffix}") as file:
        assert file["episode_lengths"][:].tolist() == [3, 6, 10]
