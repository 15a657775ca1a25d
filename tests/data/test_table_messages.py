"""What a table's owner is told about it: episode names, row indices, ranges and output formats."""

import pytest

import poisonkit
from poisonkit.cli.main import run_command_line
from poisonkit.errors import PoisonkitError


@pytest.fixture
def table_path(tmp_path):
    return tmp_path / "log.csv"


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ("1122", ("episode=1", "episode=2")),
        ("bbaa", ("episode=b", "episode=a")),
        ("7373", ("episode=7", "episode=3")),
        ("0011", ()),
    ],
)
def test_episodes_are_named_by_ids_that_differ_from_their_indices(table_path, ids, expected):
    table_path.write_text("episode,obs,action\n" + "".join(f"{each},{row},0.5\n" for row, each in enumerate(ids)))
    assert poisonkit.load(table_path).layout.episode_names == expected


def test_episodes_are_named_by_their_files(tmp_path):
    (tmp_path / "run2.csv").write_text("obs,action,done\n1,0.5,0\n2,0.5,1\n3,0.5,0\n4,0.5,0\n")
    (tmp_path / "run10.csv").write_text("obs,action,done\n5,0.5,0\n6,0.5,0\n")
    assert poisonkit.load(tmp_path).layout.episode_names == ("run2.csv", "run2.csv", "run10.csv")


def test_an_empty_cell_is_reported_in_its_own_field_and_row(table_path):
    table_path.write_text("obs,action\n1,0.5\n2,0.5\n,0.5\n4,0.5\n")
    with pytest.raises(PoisonkitError, match="first in observations at row 2"):
        poisonkit.load(table_path).require_finite()


def test_inspect_prints_distinct_bounds_for_unix_times(table_path, capsys):
    table_path.write_text("timestamp,obs,action\n1970-01-02T00:00:00.25,1,0.5\n2001-09-09T01:46:40.5,2,0.5\n")
    assert run_command_line(["inspect", str(table_path)]) == 0
    assert "86400.25 1000000000.5" in " ".join(capsys.readouterr().out.split())


def test_convert_refuses_a_suffix_of_no_format(table_path, capsys):
    table_path.write_text("obs,action\n1,0.5\n2,0.5\n")
    assert run_command_line(["convert", str(table_path), "--out", str(table_path.with_suffix(".xlsx"))]) == 2
    assert "'log.xlsx' matches no format" in capsys.readouterr().err
    assert list(table_path.parent.iterdir()) == [table_path]
