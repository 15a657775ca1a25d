"""Polars exports text as Arrow views, also inside categorical, list and struct columns."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import poisonkit


@pytest.mark.parametrize("is_file", [False, True])
def test_a_table_with_view_columns_is_read_and_copied(tmp_path, is_file):
    text_type = pa.string_view()
    ids = pa.array(["a", "a", "b", "b"], text_type)
    table = pa.table(
        {
            "episode": ids if is_file else pa.DictionaryArray.from_arrays(pa.array([0, 0, 2, 2], pa.uint32()), ids),
            "obs": [1.5, 2.5, 3.5, 4.5],
            "action": [0.5, 0.25, 0.5, 0.75],
            "comment": pa.array(["w", "x", None, "z"], text_type),
            "tags": pa.array([["p"], [], ["q", "r"], None], pa.large_list(text_type)),
            "site": pa.array([{"name": name} for name in "klmn"], pa.struct({"name": text_type})),
        }
    )
    if is_file:
        pq.write_table(table, tmp_path / "log.parquet")
    dataset = poisonkit.load(tmp_path / "log.parquet" if is_file else table)
    assert dataset.episodes.lengths.tolist() == [2, 2]
    poisonkit.convert(dataset.select_rows(np.arange(4) >= 2), tmp_path / "copy.parquet")
    assert pq.read_table(tmp_path / "copy.parquet").to_pylist() == table.to_pylist()[2:]
