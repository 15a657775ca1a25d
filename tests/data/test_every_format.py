"""The same transitions, written in each format without poisonkit, are read and converted to equal arrays."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from dataset_files import assert_holds, write_flat
from episode_files import EPISODE_WRITERS, make_episode_arrays

from poisonkit import convert, load

ALL_FIELDS = {"observations", "actions", "rewards", "next_observations", "terminals"}


def build_table(arrays):
    columns = {
        "reward": arrays["rewards"].astype(float),
        "terminated": arrays["terminals"],
        "truncated": arrays["timeouts"],
    }
    for field in ("observations", "actions", "next_observations"):
        values = arrays[field].astype(float) if arrays[field].dtype.kind == "f" else arrays[field]
        columns |= {f"{field}_{index}": column for index, column in enumerate(values.T)}
    return pa.table(columns)


def write_text(directory, arrays, suffix, delimiter):
    pyarrow.csv.write_csv(
        build_table(arrays), directory / f"log{suffix}", pyarrow.csv.WriteOptions(delimiter=delimiter)
    )
    return directory / f"log{suffix}"


def write_parquet(directory, arrays):
    columns = {key: list(values) if values.ndim > 1 else values for key, values in arrays.items()}
    pq.write_table(pa.table(columns), directory / "log.parquet")
    return directory / "log.parquet"


def write_episode_files(directory, arrays):
    (directory / "log").mkdir()
    table, stops = (
        build_table(arrays).drop_columns("truncated"),
        np.flatnonzero(arrays["terminals"] | arrays["timeouts"]) + 1,
    )
    for start, stop in zip([0, *stops], stops, strict=False):
        pq.write_table(table[start:stop], directory / f"log/{start}.parquet")
    return directory / "log"


FLAT_WRITERS = {
    "hdf5": lambda directory, arrays: write_flat(directory / "log.hdf5", arrays),
    "npz": lambda directory, arrays: write_flat(directory / "log.npz", arrays),
    "csv": partial(write_text, suffix=".csv", delimiter=";"),
    "tsv": partial(write_text, suffix=".tsv", delimiter="\t"),
    "parquet": write_parquet,
    "tables": write_episode_files,
    "frame": lambda directory, arrays: build_table(arrays),
}
WRITERS = {label: (write, ALL_FIELDS) for label, write in FLAT_WRITERS.items()}
WRITERS |= {label: (write, fields) for label, (_, write, fields) in EPISODE_WRITERS.items()}


@pytest.mark.parametrize("is_discrete", [False, True])
@pytest.mark.parametrize("label", WRITERS)
def test_every_format_is_read_and_converted_to_equal_arrays(tmp_path, label, is_discrete):
    seed = list(WRITERS).index(label)
    rng = np.random.default_rng(seed)
    lengths = rng.permutation([9, 9, 9, *rng.integers(2, 9, 2)]).tolist()
    arrays, (write, fields) = make_episode_arrays(lengths, seed, is_discrete), WRITERS[label]
    source = write(tmp_path, arrays)
    dataset = load(source)
    assert_holds(dataset.with_categories(None), arrays, fields)
    assert dataset.episodes.lengths.tolist() == lengths
    assert bool(dataset.categories) == is_discrete
    for name in ("out.hdf5", "out.parquet", "out.csv", "out-v0"):
        written = convert(source, tmp_path / name)
        copy = load(tmp_path / name)
        loses_last_rows = name == "out-v0" and "next_observations" not in fields
        assert_holds(copy, vars(written if loses_last_rows else dataset), (*ALL_FIELDS, "has_next"))
        assert (copy.categories, len(copy.episodes)) == (dataset.categories, len(lengths))
        assert dataset.column_names.items() <= copy.column_names.items()
        assert ("rewards" in copy.schema.fields) == ("rewards" in fields)
