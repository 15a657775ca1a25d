import errno
import subprocess
import sys
from pathlib import Path

import pytest

from poisonkit.data.sources.cache import clear_cache, get_cache_size, load_cached
from poisonkit.errors import PoisonkitError

CHECKSUM_BYTES = 64

pytestmark = pytest.mark.usefixtures("empty_cache")


def build_entry(path):
    path.write_text("whole")


def read_entry(path):
    if path.read_text() != "whole":
        raise PoisonkitError("damaged")
    return path


def test_an_entry_is_built_once_and_again_if_damaged():
    entry = load_cached("kind/entry.txt", build_entry, read_entry)
    assert load_cached("kind/entry.txt", pytest.fail, read_entry) == entry
    entry.write_text("wh")
    assert load_cached("kind/entry.txt", build_entry, read_entry).read_text() == "whole"


def test_a_failed_build_leaves_no_entry():
    def build_until_interrupted(path):
        build_entry(path)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load_cached("entry.txt", build_until_interrupted, read_entry)
    assert get_cache_size() == 0


def test_a_read_error_never_evicts_an_intact_entry():
    def build_directory(path):
        path.mkdir()
        build_entry(path / "part")

    def raise_read_error(_):
        raise PoisonkitError("Install pyarrow.")

    for builder in (build_directory, pytest.fail):
        with pytest.raises(PoisonkitError, match=r"Install pyarrow.\n.*delete .*entry-v0"):
            load_cached("entry-v0", builder, raise_read_error)
    part = load_cached("entry-v0", pytest.fail, lambda path: read_entry(path / "part"))
    part.write_text("wh")
    assert load_cached("entry-v0", build_directory, lambda path: read_entry(path / "part")).read_text() == "whole"


def test_an_entry_without_a_checksum_is_read_and_never_evicted(empty_cache):
    empty_cache.mkdir(parents=True)
    (empty_cache / "entry.txt").write_text("wh")
    with pytest.raises(PoisonkitError, match="is kept"):
        load_cached("entry.txt", pytest.fail, read_entry)
    assert load_cached("entry.txt", pytest.fail, Path.read_text) == "wh"


def test_the_cache_works_without_flock(monkeypatch):
    def raise_flock_error(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr("fcntl.flock", raise_flock_error)
    assert load_cached("entry.txt", build_entry, Path.read_text) == "whole"


BUILDER = """
import os, sys, time
from pathlib import Path
from poisonkit.data.sources.cache import load_cached

def build(path):
    print("built", flush=True)
    path.write_text("wh")
    os._exit(1) if sys.argv[1:] == ["die"] else time.sleep(0.3)
    path.write_text("whole")

print(load_cached("entry.txt", build, Path.read_text))
"""


def test_after_a_kill_two_processes_build_one_entry():
    subprocess.run([sys.executable, "-c", BUILDER, "die"], capture_output=True, check=False)
    assert get_cache_size() == len("wh")
    both = [subprocess.Popen([sys.executable, "-c", BUILDER], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(process.communicate()[0].split() for process in both) == [["built", "whole"], ["whole"]]
    assert get_cache_size() == len("whole") + CHECKSUM_BYTES


def test_an_unwritable_cache_still_works(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("POISONKIT_CACHE", str(tmp_path / "file" / "cache"))
    assert load_cached("entry.txt", build_entry, read_entry) == load_cached("entry.txt", pytest.fail, read_entry)
    assert caplog.text.count("Set POISONKIT_CACHE") == 1


def test_clearing_keeps_other_files_in_the_configured_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("POISONKIT_CACHE", str(tmp_path))
    (tmp_path / "thesis.tex").write_text("mine")
    load_cached("kind/entry.txt", build_entry, Path.read_text)
    assert (clear_cache(), get_cache_size()) == (len("whole") + CHECKSUM_BYTES, 0)
    assert (tmp_path / "thesis.tex").read_text() == "mine"
