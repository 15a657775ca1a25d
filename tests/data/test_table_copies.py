"""Writing tables: a copy keeps what its source has, and reads back as the dataset."""

import csv

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from fixed_findings import clean_with_findings

from poisonkit import PoisonkitError, load, save
from poisonkit.audit import repairs
from poisonkit.audit.findings import Finding
from poisonkit.data.extra_keys import read_extra_keys
from poisonkit.data.sources.manifest import create_manifest, find_clean_source

EXPORT = "\ufeffRig 7\r\nEpisode;Angle (rad); Torque;Comment\r\n"
EXPORT += '4;0,50;1,0;"a;b"\r\n4;1,50;2,5;007\r\n4;2,50;3,0;\r\n4;3,50;4,0;=x\r\n'
COLUMN_MAP = {"observations": "angle", "actions": "torque"}


def test_a_csv_copy_keeps_its_dialect_and_unchanged_cells_and_has_a_manifest(tmp_path):
    (tmp_path / "log.csv").write_bytes(EXPORT.encode())
    source = load(tmp_path / "log.csv", column_map=COLUMN_MAP)
    changed = source.replace(
        actions=source.actions + np.array([[0], [0.25], [0], [0]]), manifest=create_manifest("poisoned", source, {})
    )
    save(changed.select_rows(np.array([True, True, False, True])), tmp_path / "copy.csv")
    expected = EXPORT.replace("2,5;", "2,75;").replace("4;2,50;3,0;\r\n4;", "5;")
    assert (tmp_path / "copy.csv").read_bytes() == expected.encode()
    copy = load(tmp_path / "copy.csv")
    assert copy.manifest["action"] == "poisoned"
    assert find_clean_source(copy).content_hash == source.content_hash
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy.csv", "copy.csv.poisonkit.json", "log.csv"]


def test_force_replaces_only_an_unedited_copy(tmp_path):
    dataset = load(pa.table({"obs": [0.5, 1.5], "action": [0.5, 0.5]}))
    save(dataset, tmp_path / "copy.csv")
    save(dataset, tmp_path / "copy.csv", force=True)
    (tmp_path / "copy.csv").write_text("obs,action\n1,2\n")
    with pytest.raises(PoisonkitError, match="not poisonkit's output"):
        save(dataset, tmp_path / "copy.csv", force=True)


def test_a_parquet_copy_keeps_types_metadata_and_compression(tmp_path):
    columns = {
        "episode": pa.array(["a", "a", "b"]).dictionary_encode(),
        "obs": pa.array([{"x": [1.0, 2.0]}] * 3, pa.struct({"x": pa.list_(pa.float32())})),
        "action": pa.array([0, 1, 0], pa.int8()),
        "timestamp": pa.array([1, 2, 3], pa.timestamp("ms", "UTC")),
        "image": [b"1", b"2", None],
    }
    pq.write_table(pa.table(columns, metadata={"rig": "7"}), tmp_path / "log.parquet", compression="zstd")
    source = load(tmp_path / "log.parquet")
    save(
        source.replace(
            observations=source.observations * 2,
            next_observations=source.next_observations * 2,
            actions=1 - source.actions,
        ).take_rows(np.array([0, 1, 0, 2])),
        tmp_path / "copy.parquet",
    )
    copy = pq.read_table(tmp_path / "copy.parquet")
    assert copy.schema == pq.read_schema(tmp_path / "log.parquet")
    assert copy.schema.metadata[b"rig"] == b"7"
    assert pq.read_metadata(tmp_path / "copy.parquet").row_group(0).column(0).compression == "ZSTD"
    assert copy["episode"].to_pylist() == ["a", "a", "a-2", "b"]
    assert copy.drop_columns("timestamp").to_pylist()[1] == {
        "episode": "a",
        "obs": {"x": [2, 4]},
        "action": 0,
        "image": b"2",
    }


def test_a_cut_episode_of_a_directory_becomes_two_files(tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/LICENSE").write_text("terms")
    for name in ("a.csv", "b.csv"):
        (tmp_path / "runs" / name).write_text("obs,action\n1,0.5\n2,0.5\n3,0.5\n")
    save(load(tmp_path / "runs").select_rows(np.arange(6) != 1), tmp_path / "copy")
    assert {path.name for path in (tmp_path / "copy").iterdir()} == {
        "a.csv",
        "a-2.csv",
        "b.csv",
        "LICENSE",
        "poisonkit.json",
    }
    assert (tmp_path / "copy/a-2.csv").read_text() == "obs,action\n3,0.5\n"


def test_text_that_enters_a_csv_from_another_format_is_no_formula(tmp_path):
    save(load(pa.table({"obs": [-0.5, 1], "action": [0.5, 1], "=note": ["=1+1", "-5"]})), tmp_path / "copy.csv")
    with (tmp_path / "copy.csv").open() as stream:
        assert [row[::2] for row in csv.reader(stream)] == [["obs", "'=note"], ["-0.5", "'=1+1"], ["1", "-5"]]


def generate_table(rng):
    """Three episodes, marked by a random choice of columns."""
    steps = np.concatenate([np.arange(length) for length in rng.integers(4, 8, 3)])
    ends = np.roll(steps == 0, -1)
    terminals = ends & (rng.random(len(steps)) < 0.5)
    states = rng.normal(size=len(steps))
    columns = {"obs": states, "action": rng.normal(size=len(steps)), "row": np.arange(len(steps))}
    markers = {
        "episode": np.cumsum(steps == 0),
        "step": steps,
        "truncated": ends & ~terminals,
        "terminated": terminals,
        "done": ends,
        "is_first": steps == 0,
        "time": steps / 10,
    }
    columns |= {key: values for key, values in markers.items() if rng.random() < 0.4}
    if (layout := rng.integers(3)) == 1:
        columns["next_obs"] = np.where(ends, 9, np.roll(states, -1))
    elif layout == 2 and {"done", "is_first"} & columns.keys():
        columns["action"][ends] = np.nan
    return pa.table(columns)


@pytest.mark.parametrize("seed", range(60))
def test_any_table_reads_back_after_rows_are_changed_dropped_and_repeated(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table, suffix = generate_table(rng), rng.choice([".csv", ".parquet"])
    write_table = pyarrow.csv.write_csv if suffix == ".csv" else pq.write_table
    if is_directory := seed % 3 == 0:
        (tmp_path / "log").mkdir()
        write_table(table, tmp_path / f"log/1{suffix}")
        write_table(table, tmp_path / f"log/2{suffix}")
    else:
        write_table(table, tmp_path / f"log{suffix}")
    source = load(tmp_path / ("log" if is_directory else f"log{suffix}"))
    rows = np.append(np.flatnonzero(rng.random(len(source)) < 0.8), np.arange(rng.integers(4)))
    dataset = source.replace(actions=source.actions * 2)
    dataset = dataset.take_rows(rows) if seed % 4 else dataset
    path = tmp_path / f"copy{rng.choice(['.csv', '.tsv', '.parquet', '.hdf5', *[''] * 4 * is_directory])}"
    save(dataset, path)
    copy = load(path)
    for field in ("observations", "actions", "next_observations", "terminals", "episode_ends", "timestamps"):
        np.testing.assert_array_equal(getattr(copy, field), getattr(dataset, field), field)


@pytest.mark.parametrize("seed", range(30))
def test_any_repair_of_a_table_is_written_and_keeps_the_other_columns(tmp_path, seed):
    rng = np.random.default_rng(seed)
    path = tmp_path / f"log{rng.choice(['.csv', '.parquet'])}"
    (pyarrow.csv.write_csv if path.suffix == ".csv" else pq.write_table)(generate_table(rng), path)
    source = load(path)
    ends, inner_rows = source.episodes.last_rows, np.flatnonzero(~source.episode_ends)
    options = [
        {"repair": repairs.InsertBoundary(), "rows": rng.choice(inner_rows, 1)},
        {"repair": repairs.DiscardNextState(), "rows": rng.choice(inner_rows, 1)},
        {"repair": repairs.Drop() if source.stores_next_observations else repairs.RemoveEndFlags(), "rows": ends[:1]},
        {"repair": repairs.ConvertToTimeouts(), "rows": ends[-2:]},
        {"repair": repairs.InvertAffine((3.0,), (0.1,)), "episodes": [0], "field": "observations", "columns": [0]},
    ]
    findings = [Finding(f"kind_{index}", "A message.", **options[index]) for index in rng.permutation(5)[:2]]
    out = path.with_stem("clean")
    expected = clean_with_findings(path, *findings, out=out).dataset
    copy = load(out)
    assert copy.content_hash == expected.content_hash
    np.testing.assert_array_equal(copy.episode_ends, expected.episode_ends)
    row_numbers = dict(read_extra_keys(source.layout))["infos/row"][expected.layout.source_rows]
    np.testing.assert_array_equal(dict(read_extra_keys(copy.layout))["infos/row"], row_numbers)
