import json
import subprocess
import sys

import pytest

import poisonkit
from poisonkit.cli.main import run_command_line

TABLE = "run,Time (s),angle,fan,comment\n7,0,0.5,0,a\n7,1,,1,b\n7,2,-1.5,1,c\n8,0,2.5,0,d\n8,1,1,0,e\n"
OPTIONS = "--map", "observations=angle", "--map", "actions=fan", "--map", "episode_ids=run"


@pytest.fixture(autouse=True)
def write_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text(TABLE)


def test_inspect_reports_how_a_table_was_read_without_importing_torch():
    script = (
        "import sys; from poisonkit.cli.main import run_command_line as run; run(); assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", script, "inspect", "log.csv", *OPTIONS, "--json"]
    summary = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (summary["format"], summary["rows"], summary["episodes"], summary["category_count"]) == ("csv", 5, 2, 2)
    assert summary["columns"]["observations"] == [
        {"name": "observations[angle]", "min": -1.5, "max": 2.5, "non_finite": 1}
    ]
    assert summary["keys"]["timestamps"] == ["Time (s)"]
    assert summary["ignored_keys"] == ["comment"]
    assert "read as 2 discrete actions" in " ".join(summary["notices"])


def test_inspect_suggests_an_audit_with_the_same_map(capsys):
    assert run_command_line(["inspect", "log.csv", *OPTIONS]) == 0
    output = capsys.readouterr().out
    assert "2 of 2 to 3 (median 2) rows; 0 terminal" in output
    assert f"Next: poisonkit audit log.csv {' '.join(OPTIONS)}" in output


@pytest.mark.parametrize("format_name", ["hdf5", "parquet"])
def test_a_converted_table_is_read_without_a_map(format_name):
    assert run_command_line(["convert", "log.csv", *OPTIONS, "--format", format_name]) == 0
    summary = poisonkit.inspect(f"log.{format_name}").summary
    source = poisonkit.inspect("log.csv", column_map=dict(pair.split("=") for pair in OPTIONS[1::2])).summary
    assert summary["format"] == format_name
    for key in ("content_hash", "episode_lengths", "columns", "category_count"):
        assert summary[key] == source[key]
    assert run_command_line(["convert", "log.csv", *OPTIONS, "--format", format_name]) == 2
