from pathlib import Path

import numpy as np
import pytest
from toy_data import make_toy_arrays

import poisonkit


@pytest.mark.parametrize("out", ["clean.hdf5", "clean-v0"])
def test_restore_undoes_clean(cli, out):
    arrays = make_toy_arrays(100)
    arrays["rewards"][10] = np.nan
    np.savez("logs.npz", **arrays)
    Path("finite.toml").write_text('facts = ["non_finite"]')
    summary = cli.run_json("clean", "logs.npz", "--suite", "finite.toml", "--out", out)
    assert (summary["rows_dropped"], summary["changes"]) == (1, f"{out}.changes.npz")
    assert "Restored 100 rows" in cli("restore", out, "--out", "source.npz").out
    assert poisonkit.load("source.npz").content_hash == poisonkit.load("logs.npz").content_hash


def test_restore_names_a_missing_change_file(cli):
    assert "toy.hdf5.changes.npz" in cli.run_expecting_error("restore", "toy.hdf5")


def test_a_mapped_table_is_audited_cleaned_and_restored(cli):
    lines = [f"{row // 10},{row / 4},{'nan' if row == 5 else row / 8},note {row}" for row in range(30)]
    Path("logs.csv").write_text("\n".join(["episode,depth,valve,comment", *lines]))
    Path("finite.toml").write_text('facts = ["non_finite"]')
    options = "--suite", "finite.toml", "--map", "observations=depth", "--map", "actions=valve"
    text = cli("audit", "logs.csv", *options, code=1).out
    assert "not audited: comment" in text
    cli(*text.partition("Next: poisonkit")[2].split())
    assert "note 5" not in Path("logs-clean.csv").read_text()
    cli("restore", "logs-clean.csv", "--out", "source.csv")
    restored, source = (
        poisonkit.load("source.csv"),
        poisonkit.load("logs.csv", column_map={"observations": "depth", "actions": "valve"}),
    )
    assert (restored.content_hash, restored.column_names) == (source.content_hash, source.column_names)
    assert "note 5" in Path("source.csv").read_text()
