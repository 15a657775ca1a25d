import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from poisonkit.errors import PoisonkitError
from poisonkit.filesystem import acquire_lock, check_output, encode_json, write_atomically


def test_an_existing_output_needs_force(tmp_path):
    path = tmp_path / "out.hdf5"
    check_output(path, force=False)
    assert not list(tmp_path.iterdir())
    path.write_text("mine")
    with pytest.raises(PoisonkitError, match="--force"):
        check_output(path, force=False)
    check_output(path, force=True)
    assert path.read_text() == "mine"


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_an_input_or_a_link_to_it_is_refused_even_with_force(tmp_path, link):
    source = out = tmp_path / "source.hdf5"
    source.write_text("data")
    if link:
        out = tmp_path / "link.hdf5"
        link(source, out)
    with pytest.raises(PoisonkitError, match="would change the input"):
        check_output(out, force=True, inputs=[None, "walker2d-medium", source])


def test_an_output_may_neither_be_inside_an_input_directory_nor_contain_one(tmp_path):
    source = tmp_path / "outer" / "source-v0"
    source.mkdir(parents=True)
    for out in (source / "out.hdf5", source.parent):
        with pytest.raises(PoisonkitError, match="would change the input"):
            check_output(out, force=True, inputs=[source], is_directory=True)


@pytest.mark.parametrize(
    ("name", "message"), [("", "is a directory"), ("absent/out.hdf5", "does not exist"), ("x" * 300, "Cannot write")]
)
def test_a_path_that_cannot_be_written_is_refused(tmp_path, name, message):
    with pytest.raises(PoisonkitError, match=message):
        check_output(tmp_path / name, force=True)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), PoisonkitError)],
)
def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path, failure, raised):
    path = tmp_path / "out.npz"
    path.write_text("old")
    with pytest.raises(raised), write_atomically(path) as temporary:
        temporary.write_text("half")
        raise failure
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out.npz", "old")]


def test_a_directory_replaces_a_directory(tmp_path):
    path = tmp_path / "out-v0"
    for name in ("old", "new"):
        with write_atomically(path) as temporary:
            temporary.mkdir()
            (temporary / name).touch()
    assert sorted(tmp_path.rglob("*")) == [path, path / "new"]


@pytest.mark.parametrize("flock_errno", [None, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_lock_is_exclusive_with_and_without_flock(tmp_path, monkeypatch, flock_errno):
    def raise_flock_error(*_):
        raise OSError(flock_errno, "no locks")

    def try_lock():
        with acquire_lock(tmp_path / "lock", timeout=0):
            return True

    if flock_errno:
        monkeypatch.setattr("fcntl.flock", raise_flock_error)
    with ThreadPoolExecutor(1) as pool:
        with acquire_lock(tmp_path / "lock"), pytest.raises(TimeoutError):
            pool.submit(try_lock).result()
        assert pool.submit(try_lock).result()


def test_json_keeps_a_non_utf8_file_name_and_writes_null_for_nan():
    encoded = encode_json({"name": os.fsdecode(b"caf\xe9.npz"), "values": (1.5, float("nan"), float("-inf"))})
    assert encoded == rb'{"name": "caf\udce9.npz", "values": [1.5, null, null]}'
    assert os.fsencode(json.loads(encoded)["name"]) == b"caf\xe9.npz"
