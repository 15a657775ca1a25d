import json

import h5py
import pytest
from dataset_files import write_flat
from toy_data import make_toy_arrays

from poisonkit import save
from poisonkit.data.sources import d4rl, minari_ids
from poisonkit.data.sources.manifest import create_manifest, find_clean_source, iterate_history
from poisonkit.data.sources.resolve import load
from poisonkit.errors import PoisonkitError


def write_derived_copy(action, source, path):
    save(source.replace(rewards=source.rewards + 1, manifest=create_manifest(action, source, {"seed": 3})), path)
    return load(path)


@pytest.fixture
def clean(tmp_path):
    (tmp_path / "work").mkdir()
    return load(write_flat(tmp_path / "work" / "clean.hdf5", make_toy_arrays(20)))


@pytest.fixture
def poisoned(clean):
    return write_derived_copy("poisoned", clean, clean.path.with_name("poisoned.hdf5"))


def test_earlier_records_are_kept_and_lead_to_the_clean_source(clean, poisoned, tmp_path):
    last = write_derived_copy(
        "cleaned", write_derived_copy("poisoned", poisoned, tmp_path / "twice.npz"), tmp_path / "cleaned.hdf5"
    )
    assert [(record["action"], record["source"]["name"]) for record in iterate_history(last)] == [
        ("cleaned", "twice.npz"),
        ("poisoned", "poisoned.hdf5"),
        ("poisoned", "clean.hdf5"),
    ]
    assert last.manifest["details"] == {"seed": 3}
    assert find_clean_source(last).path == find_clean_source(poisoned).path == clean.path
    assert find_clean_source(clean) is None


def test_a_source_that_moved_with_the_file_is_found(clean, poisoned, tmp_path):
    moved = (tmp_path / "work").rename(tmp_path / "moved")
    assert find_clean_source(load(moved / "poisoned.hdf5")).path == moved / "clean.hdf5"


def test_a_changed_or_deleted_source_is_not_used(clean, poisoned, caplog):
    write_flat(clean.path, make_toy_arrays(20, seed=1))
    assert find_clean_source(poisoned) is None
    clean.path.unlink()
    assert find_clean_source(poisoned) is None
    assert "holds other data" in caplog.messages[0]
    assert "was not found" in caplog.messages[1]


def test_a_poisoned_source_is_not_clean(poisoned):
    assert (
        find_clean_source(poisoned.replace(manifest=create_manifest("poisoned", poisoned, {}) | {"previous": None}))
        is None
    )


@pytest.mark.parametrize(("name", "kind"), [("hopper-medium-v2", "d4rl"), ("mujoco/hopper/medium-v0", "minari")])
def test_a_manifest_starts_no_download(clean, monkeypatch, name, kind):
    for module, function_name in ((d4rl, "_download_release"), (minari_ids, "_download_dataset")):
        monkeypatch.setattr(module, function_name, lambda *_: pytest.fail("downloaded"))
    manifest = create_manifest("poisoned", clean.replace(name=name, kind=kind), {})
    assert find_clean_source(clean.replace(manifest=manifest)) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2}', "later poisonkit"),
        ('{"version": 1}', "damaged"),
        ("{", "damaged"),
        (json.dumps([]), "damaged"),
    ],
)
def test_an_unreadable_manifest_is_never_taken_for_none(poisoned, text, message):
    with h5py.File(poisoned.path, "r+") as file:
        file.attrs["poisonkit_manifest"] = text
    with pytest.raises(PoisonkitError, match=message):
        load(poisoned.path)


def test_a_source_in_another_directory_is_found_without_storing_its_path(tmp_path):
    (tmp_path / "private-project").mkdir()
    write_flat(tmp_path / "private-project" / "logs.hdf5", make_toy_arrays(30, seed=8))
    source = load(tmp_path / "private-project" / "logs.hdf5")
    shared = write_derived_copy("poisoned", source, tmp_path / "shared.hdf5")
    assert b"private-project" not in shared.path.read_bytes()
    assert find_clean_source(shared).path == source.path


def test_only_writing_a_copy_records_the_source_path_in_the_cache(clean, empty_cache, tmp_path):
    derived = clean.replace(rewards=clean.rewards + 1, manifest=create_manifest("poisoned", clean, {}))
    assert not empty_cache.exists()
    save(derived, tmp_path / "clean.hdf5")
    assert (empty_cache / "sources" / clean.content_hash).read_text() == str(clean.path)

    (tmp_path / "other").mkdir()
    save(load(tmp_path / "clean.hdf5"), tmp_path / "other" / "copy.npz")  # its file has the name of the source
    assert find_clean_source(load(tmp_path / "other" / "copy.npz")).path == clean.path


def test_a_file_with_d4rls_name_has_its_task_if_the_sizes_fit(tmp_path):
    for name in ("hopper_medium_replay-v2.hdf5", "walker2d_medium-v2.hdf5"):
        write_flat(tmp_path / name, make_toy_arrays(30, 11, 3))
    assert [load(path).env for path in sorted(tmp_path.iterdir())] == ["Hopper-v4", None]
