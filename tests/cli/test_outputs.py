"""What may be replaced, and that a dataset and its truth file change together."""

import itertools
import pkgutil
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from commands import TINY
from dataset_files import write_flat, write_minari
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.api import generate as generate_api
from poisonkit.data.ground_truth import GroundTruth, get_truth_path

GENERATE = "generate", "toy.hdf5", "--method", "random"
FIXTURES = Path(__file__).parents[1] / "fixtures" / "release_0_1"
DETECTOR = """
import numpy as np
from poisonkit.audit.detector import Detection

def first_row(case):
    rows = np.arange(len(case.data)) < 1
    return Detection(rows * 1.0, {"rows": rows})
"""
QUICK_AUDIT = "--suite", "quick.toml", "--detector", "mine.py:first_row"


@pytest.fixture(autouse=True)
def _write_quick_audit(cli):
    Path("quick.toml").write_text('facts = ["non_finite"]')
    Path("mine.py").write_text(DETECTOR)


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("names", [("r.npz", "r.npz"), ("r.npz", "r.hdf5"), ("r-v0", "r-v0")])
def test_of_two_concurrent_writers_exactly_one_succeeds(monkeypatch, names, force):
    barrier, poison = threading.Barrier(2, timeout=60), generate_api.poison_dataset

    def poison_together(*arguments):
        barrier.wait()
        return poison(*arguments)

    monkeypatch.setattr(generate_api, "poison_dataset", poison_together)
    with ThreadPoolExecutor(2) as pool:
        futures = {
            pool.submit(
                poisonkit.generate, make_toy_arrays(100), method="random", seed=seed, out=name, force=force
            ): name
            for seed, name in enumerate(names)
        }
    [winner] = [future for future in futures if not future.exception()]
    [loser] = futures.keys() - {winner}
    assert "Another process" in str(loser.exception())
    name, expected_hash = futures[winner], winner.result().dataset.content_hash
    assert poisonkit.load(name).content_hash == GroundTruth.load(get_truth_path(name)).content_hash == expected_hash
    assert {*Path().glob("r*"), *Path().glob(".*")} == {Path(name), get_truth_path(name)}


@pytest.mark.parametrize(
    ("work", "arguments"),
    [
        ("poisonkit.api.clean.apply_defence", ["clean", "toy.hdf5", *QUICK_AUDIT, "--out"]),
        ("poisonkit.api.audit.write_archive", ["audit", "toy.hdf5", *QUICK_AUDIT, "--scores"]),
        ("poisonkit.api.pretrain.warn_on_low_correlation", ["pretrain", "toy.hdf5", "--steps", 1, *TINY, "--out"]),
    ],
)
def test_a_file_that_appears_during_the_work_is_kept(cli, monkeypatch, work, arguments):
    function = pkgutil.resolve_name(work)

    def write_and_call(*arguments):
        Path("out").write_text("theirs")
        return function(*arguments)

    monkeypatch.setattr(work, write_and_call)
    assert "Another process" in cli(*arguments, "out", code=2).err
    assert Path("out").read_text() == "theirs"


@pytest.mark.parametrize("failing_call", range(4))
def test_an_interrupted_rename_restores_the_old_dataset_and_truth(cli, monkeypatch, failing_call):
    cli(*GENERATE)
    before, rename, calls = read_files(), Path.rename, itertools.count()

    def rename_then_interrupt(path, target):
        rename(path, target)
        if next(calls) == failing_call:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename_then_interrupt)
    cli(*GENERATE, "--seed", 1, "--force", code=130)
    assert read_files() == before


@pytest.mark.parametrize(
    "arguments",
    [
        [*GENERATE, "--out", "logs.npz"],
        [*GENERATE, "--out", "logs.hdf5"],
        [*GENERATE, "--out", "notes.hdf5"],
        ["clean", "toy.hdf5", "--out", "logs.npz"],
        ["audit", "toy.hdf5", "--scores", "logs.npz"],
        ["audit", "toy.hdf5", "--html", "mine.py"],
        ["pretrain", "toy.hdf5", "--out", "logs.hdf5"],
    ],
)
def test_force_never_replaces_a_users_file(cli, arguments):
    for name in ("logs.npz", "logs.hdf5", "notes.truth.npz"):
        write_flat(Path(name), make_toy_arrays(10))
    before = read_files()
    assert "--force does not replace it" in cli.run_expecting_error(*arguments, "--force")
    assert read_files() == before


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["clean", "toy.hdf5", *QUICK_AUDIT, "--out", "out.npz"], 0),
        (["audit", "toy.hdf5", *QUICK_AUDIT, "--scores", "out.npz", "--html", "out.html"], 1),
        (["pretrain", "toy.hdf5", "--steps", 1, *TINY], 0),
    ],
)
def test_force_replaces_earlier_output(cli, arguments, code):
    cli(*arguments, code=code)
    assert "pass --force" in cli.run_expecting_error(*arguments)
    cli(*arguments, "--force", code=code)


@pytest.mark.parametrize("name", ["plain.npz", "plain.hdf5", "plain-v0"])
def test_save_replaces_its_own_copy_of_data_without_records(name):
    for row_count in (10, 20):
        poisonkit.save(poisonkit.load(make_toy_arrays(row_count)), name, force=True)
    assert len(poisonkit.load(name)) == 20


def test_force_replaces_the_output_of_the_first_release(cli):
    for name in ("generated.npz", "generated.truth.npz", "attack-critic.safetensors"):
        shutil.copy(FIXTURES / name, name)
    cli(*GENERATE, "--out", "generated.npz", "--force")
    cli("pretrain", "toy.hdf5", "--steps", 1, *TINY, "--out", "attack-critic.safetensors", "--force")
    assert len(GroundTruth.load("generated.truth.npz").touched) == 400


def test_force_replaces_output_beside_a_source_or_a_directory_of_the_same_stem(cli):
    Path("toy").mkdir()
    for seed in (0, 1):
        cli(*GENERATE, "--seed", seed, "--out", "toy.npz", "--force")
    assert poisonkit.load("toy.npz").manifest["details"]["seed"] == 1


def test_an_input_is_protected_under_every_name(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    write_minari(tmp_path / "root" / "logs-v0", make_toy_arrays(20))
    before = read_files()
    for arguments in (
        ["generate", "~/toy.hdf5", "--out", "toy.hdf5"],
        ["pretrain", "~/toy.hdf5", "--out", "toy.hdf5"],
        ["audit", "~/toy.hdf5", "--scores", "toy.hdf5"],
        ["audit", "toy.hdf5", *QUICK_AUDIT, "--html", "mine.py"],
        ["clean", "toy.hdf5", *QUICK_AUDIT, "--out", "mine.py"],
        ["audit", "logs-v0", "--html", "root/logs-v0/page.html"],
    ):
        assert "would change the input" in cli.run_expecting_error(*arguments, "--force")
    assert read_files() == before


def test_a_truth_file_goes_with_the_dataset_that_is_replaced(cli):
    poisoned = poisonkit.generate(make_toy_arrays(100), method="random", out="x.hdf5").dataset
    poisonkit.save(poisoned, "x.hdf5", force=True)
    for _ in range(2):
        cli("clean", "toy.hdf5", *QUICK_AUDIT, "--out", "x.npz", "--force")
    GroundTruth.load("x.truth.npz").require_match(poisonkit.load("x.hdf5"))
    cli("clean", "toy.hdf5", *QUICK_AUDIT, "--out", "x.hdf5", "--force")
    assert not Path("x.truth.npz").exists()


@pytest.mark.parametrize("options", [["--format", "minari"], ["--out", "logs-v0-clean-v0"]])
def test_clean_writes_minari_with_every_info(cli, options):
    import minari

    write_minari(Path("logs-v0").absolute(), make_toy_arrays(20, horizon=10, terminal_rate=0))
    cli("clean", "logs-v0", *QUICK_AUDIT, *options)
    episodes = minari.MinariDataset(Path("logs-v0-clean-v0/data").absolute())
    assert np.array_equal(np.concatenate([each.infos["row"] for each in episodes]), np.r_[1:11, 10:21])
