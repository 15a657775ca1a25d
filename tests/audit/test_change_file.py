"""The source of a repair is restored from its output and the change file."""

from functools import partial

import numpy as np
import pytest
from episode_files import EPISODE_WRITERS, make_episode_arrays, write_lerobot
from fixed_findings import clean_with_findings
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.audit import repairs
from poisonkit.audit.findings import Finding
from poisonkit.data.formats.registry import get_default_suffix
from poisonkit.data.transition_arrays import ARRAY_FIELDS

ROW_COUNT = 120
FORMAT_WRITERS = {name: writer for name, writer, _ in EPISODE_WRITERS.values()}
FORMAT_WRITERS["lerobot-video"] = partial(write_lerobot, has_video=True)


def draw_findings(rng):
    options = [
        dict(repair=repairs.Drop()),
        dict(repair=repairs.InsertBoundary()),
        dict(repair=repairs.DiscardNextState()),
        dict(repair=repairs.RemoveEndFlags()),
        dict(repair=repairs.ConvertToTimeouts()),
        dict(repair=repairs.InvertAffine((3.0,), (0.1,)), field=rng.choice(["observations", "actions"]), columns=[1]),
        dict(repair=repairs.PermuteColumns((2, 0)), field="observations", columns=[0, 2]),
        dict(repair=repairs.ShiftField(int(rng.choice([-2, 1]))), field=rng.choice(["observations", "rewards"])),
    ]
    starts = rng.integers(ROW_COUNT - 14, size=len(options))
    return [
        Finding(f"kind_{index}", "A message.", rows=start + np.arange(rng.integers(1, 16)), **options[index])
        for index, start in enumerate(starts)
        if index == 0 or rng.random() < 0.6
    ]


@pytest.mark.parametrize("seed", range(24))
def test_any_repair_is_undone_exactly(tmp_path, seed):
    rng = np.random.default_rng(seed)
    arrays = make_toy_arrays(ROW_COUNT, seed=seed, horizon=20, terminal_rate=0.05, dtype=rng.choice(["f4", "f8"]))
    nan_finding = Finding("out_of_range", "NaN.", field="rewards", rows=rng.integers(ROW_COUNT, size=1))
    arrays["rewards"][nan_finding.rows] = np.nan
    if seed % 3 == 1:
        del arrays["next_observations"]
    elif seed % 3 == 2:
        arrays["next_observations"][arrays["terminals"]] = np.nan
    arrays |= {"infos/qpos": rng.normal(size=(ROW_COUNT, 2)), "timestamps": np.arange(ROW_COUNT) / 30}
    arrays["episode_lengths"] = poisonkit.load(arrays).episodes.lengths
    source, out = poisonkit.load(arrays), tmp_path / f"clean.{'npz' if seed % 2 else 'hdf5'}"

    result = clean_with_findings(source, nan_finding, *draw_findings(rng), out=out)
    assert poisonkit.load(out).content_hash == result.dataset.content_hash != source.content_hash
    for restored in (
        poisonkit.restore(result.dataset, changes=result.changes),
        poisonkit.restore(out, out=tmp_path / "source.npz"),
    ):
        for field in (*ARRAY_FIELDS, "timestamps"):
            np.testing.assert_array_equal(getattr(restored, field), getattr(source, field), strict=True)
    with np.load(tmp_path / "source.npz") as written:
        for key, values in arrays.items():
            np.testing.assert_array_equal(written[key], values, strict=True)


def test_the_file_lists_the_changed_and_dropped_rows(tmp_path):
    arrays = make_toy_arrays(ROW_COUNT, terminal_rate=0)
    negation = Finding("a", "Negated.", field="rewards", rows=[3, 4], repair=repairs.InvertAffine((-1,), (0,)))
    clean_with_findings(arrays, negation, Finding("b", "Wrong.", rows=[9]), out=tmp_path / "clean.npz")
    with np.load(tmp_path / "clean.npz.changes.npz", allow_pickle=False) as changes:
        assert np.flatnonzero(~changes["kept"]).tolist() == [9]
        assert (changes["rewards_rows"].tolist(), changes["actions_rows"].tolist()) == ([3, 4, 9], [9])
        assert np.array_equal(changes["rewards_original"], arrays["rewards"][[3, 4, 9]])
        assert b"Negated." in changes["findings"].item()


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"changes_version": 2}, "version"),
        ({"content_hash": "0"}, "does not belong"),
        ({"rewards_original": [1.0]}, "damaged"),
        ({"kept": [True]}, "damaged"),
    ],
)
def test_a_wrong_change_file_is_refused(tmp_path, replacements, message):
    result = clean_with_findings(make_toy_arrays(ROW_COUNT), Finding("b", "Wrong.", rows=[9]))
    np.savez(tmp_path / "changes.npz", **result.changes.arrays | replacements)
    with pytest.raises(poisonkit.PoisonkitError, match=message):
        poisonkit.restore(result.dataset, changes=tmp_path / "changes.npz")


@pytest.mark.parametrize("name", FORMAT_WRITERS)
def test_an_episodic_format_is_cleaned_and_restored(tmp_path, name):
    (tmp_path / "source").mkdir()
    path = FORMAT_WRITERS[name](tmp_path / "source", make_episode_arrays())
    findings = (
        Finding("a", "Wrong.", rows=[2]),
        Finding("b", "A jump.", rows=[12], repair=repairs.InsertBoundary()),
        Finding(
            "c", "Doubled.", field="observations", columns=[0], episodes=[1], repair=repairs.InvertAffine((2,), (0,))
        ),
    )
    out = tmp_path / f"clean{get_default_suffix(str(path))}"
    result = clean_with_findings(path, *findings, out=out)
    assert poisonkit.load(out).content_hash == result.dataset.content_hash
    assert result.kept[0] == (name != "lerobot-video")
    poisonkit.restore(out, out=tmp_path / "restored.hdf5")
    assert poisonkit.load(tmp_path / "restored.hdf5").content_hash == poisonkit.load(path).content_hash
