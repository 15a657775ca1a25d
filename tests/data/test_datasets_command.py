import json
from pathlib import Path

from poisonkit.cli.datasets import datasets
from poisonkit.data.sources.cache import load_cached


def test_it_lists_the_names_and_clears_the_cache(empty_cache, capsys):
    load_cached("entry", lambda path: path.write_bytes(bytes(1_500_000)), Path.stat)
    datasets()
    text = capsys.readouterr().out
    assert "walker2d-medium-replay-v2" in text
    assert f"1.5 MB in {empty_cache}" in text

    datasets(clear=True, as_json=True)
    document = json.loads(capsys.readouterr().out)
    assert document["cache"] == {"path": str(empty_cache), "bytes": 0, "freed_bytes": 1_500_064}  # with its checksum
    assert [entry["kind"] for entry in document["datasets"]] == ["builtin"] * 6 + ["d4rl"] * 6
