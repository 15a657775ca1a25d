"""What a copy of Minari data keeps, and which directories an output may replace."""

import errno
import json
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
from dataset_files import assert_holds, read_flat, write_flat, write_minari
from toy_data import make_toy_arrays

from poisonkit import PoisonkitError, generate, load, save
from poisonkit.data.formats.registry import FORMATS
from poisonkit.data.ground_truth import GroundTruth

ARRAYS = make_toy_arrays(30, 3, 1, horizon=10, terminal_rate=0)
RELEASE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "release_0_1"


@pytest.fixture
def source(tmp_path):
    return write_minari(tmp_path / "source-v0", ARRAYS)


def read_infos(directory, key):
    return [episode.infos[key].tolist() for episode in minari.MinariDataset(directory / "data")]


@pytest.mark.parametrize("name", ["copy.hdf5", "copy.npz"])
def test_final_infos_survive_a_flat_copy(name, source, tmp_path):
    save(load(source), tmp_path / name)
    flat = read_flat(tmp_path / name)
    assert (flat["infos/row"].tolist(), flat["next_infos/row"].tolist()) == ([*range(30)], [*range(1, 31)])
    save(load(tmp_path / name).select_rows(np.arange(30) != 24), tmp_path / "copy-v0", format="minari")
    expected = [[*range(11)], [*range(10, 21)], [*range(20, 25)], [*range(25, 31)]]
    assert read_infos(tmp_path / "copy-v0", "row") == expected


def test_infos_of_a_flat_source_are_padded_to_one_for_each_state(tmp_path):
    save(load(ARRAYS | {"infos/row": np.arange(30)}), tmp_path / "copy-v0", format="minari")
    assert read_infos(tmp_path / "copy-v0", "row")[1] == [*range(10, 20), 19]


@pytest.mark.parametrize("entry", [".git/HEAD", "data/notes.txt", ".notes"])
def test_force_replaces_only_a_directory_that_holds_our_output_alone(entry, source, tmp_path):
    output_directory = tmp_path / "copy-v0"
    for _ in range(2):
        generate(source, method="random", out=output_directory, format="minari", force=True)
    (output_directory / entry).parent.mkdir(exist_ok=True)
    (output_directory / entry).write_text("notes")
    with pytest.raises(PoisonkitError, match="poisonkit did not write"):
        generate(source, method="random", out=output_directory, format="minari", force=True)
    assert (output_directory / entry).read_text() == "notes"


def test_force_does_not_replace_another_programs_dataset(source):
    with pytest.raises(PoisonkitError, match="never replaced"):
        generate(ARRAYS, method="random", out=source, format="minari", force=True)
    assert_holds(load(source), ARRAYS)


def make_locking_fail(monkeypatch, error_number):
    class LockingFile(h5py.File):
        def __init__(self, name, *args, **options):
            if isinstance(name, str | Path) and options.get("locking") is not False:
                raise OSError(error_number, f"Unable to open file (unable to lock file, errno = {error_number})")
            super().__init__(name, *args, **options)

    monkeypatch.setattr(h5py, "File", LockingFile)


def test_minari_data_is_read_and_copied_without_file_locks(source, tmp_path, monkeypatch):
    make_locking_fail(monkeypatch, errno.ENOLCK)
    save(load(source), tmp_path / "copy-v0", format="minari")
    save(load(tmp_path / "copy-v0"), tmp_path / "copy.hdf5")
    assert_holds(load(tmp_path / "copy.hdf5"), ARRAYS)


@pytest.mark.parametrize(("error_number", "message"), [(errno.EAGAIN, "Another program"), (errno.EIO, "Cannot lock")])
def test_only_lock_contention_is_blamed_on_another_program(error_number, message, tmp_path, monkeypatch):
    path = write_flat(tmp_path / "data.hdf5", ARRAYS)
    make_locking_fail(monkeypatch, error_number)
    with pytest.raises(PoisonkitError, match=message):
        load(path)


@pytest.mark.parametrize("name", ["pendulum-v0", "pendulum.npz"])
def test_copies_written_by_release_0_1_open_whole(name):
    dataset = load(RELEASE_DIRECTORY / name)
    assert (dataset.env, dataset.reference_scores, dataset.manifest["action"]) == ("Pendulum-v1", (-9, 1), "poisoned")
    np.testing.assert_array_equal(dataset.action_bounds, [[-1], [1]])
    truth = GroundTruth.load(RELEASE_DIRECTORY / f"{name.removesuffix('.npz')}.truth.npz")
    assert truth.restore_source(dataset).content_hash == dataset.manifest["source"]["content_hash"]


def test_a_minari_copy_written_by_release_0_1_is_replaceable_and_has_its_recorded_task():
    directory = RELEASE_DIRECTORY / "pendulum-v0"
    FORMATS["minari"].check_output_path(directory)
    assert "env_config" not in json.loads((directory / "data" / "metadata.json").read_text())["poisonkit_task"]
    assert load(directory).task.time_limit == 10
