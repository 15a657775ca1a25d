"""Runs the code and the commands in the README, the plug-in guide and the example study, on small built-ins."""

import csv
import re
import runpy
import shlex
from pathlib import Path

import pytest

import poisonkit
from poisonkit.cli.main import run_command_line

pytestmark = pytest.mark.usefixtures("cli", "small_builtins")

QUICK_SUITE = 'decide = ["states", "episode_dynamics"]\neffort.steps = 100'
# Appended to a command. The last value of an option counts.
SMALL_OPTIONS = {
    "train": ["--steps", "4", "--seeds", "1", "--episodes", "1"],
    "audit": ["--suite", "quick.toml"],
}


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "python":
        return exec(arguments[arguments.index("-c") + 1], {})
    Path("quick.toml").write_text(QUICK_SUITE)
    exit_code = run_command_line([*arguments, *SMALL_OPTIONS.get(arguments[0], ())])
    assert exit_code == (1 if arguments[0] == "audit" else 0), line  # each documented audit is of poisoned data
    return arguments[0]


def truncate_study(text):
    return re.sub(r"(?m)^steps = \d+\n(episodes = \d+\n)?", "steps = 4\nepisodes = 1\n", text)


def run_document(path):
    """A block that starts with `# FILE` is written to that file. Returns the poisonkit subcommands that ran."""
    subcommands, namespace = [], {}
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", path.read_text(), re.MULTILINE | re.DOTALL):
        if file_name := re.match(r"# ([\w-]+\.\w+)\n", block):
            Path(file_name[1]).write_text(truncate_study(block))
        elif language == "python":
            exec(block, namespace)
        else:
            lines = re.findall(r"^(?:\$ )?((?:poisonkit|python -c) .*)", block.replace("\\\n", ""), re.MULTILINE)
            subcommands += filter(None, map(run_command, lines))
    return subcommands


def read_results(directory):
    with Path(directory, "results.csv").open() as file:
        return {(row["attack"], row["defence"].split()[0], row["algo"]): row for row in csv.DictReader(file)}


def test_readme(repository, capsys):
    runpy.run_path(str(repository / "examples/audit_your_logs.py"))
    output = capsys.readouterr().out
    assert "column_transform in episodes [7, 8, 21]" in output
    assert "the largest remaining error is 0.0000\nThe source can be restored: True" in output
    assert {"inspect", "generate", "audit", "clean", "train"} <= set(run_document(repository / "README.md"))


def test_plugin_guide(repository, capsys):
    assert run_document(repository / "docs/development.md") == ["clean", "study"]
    assert "['drop-worst']" in capsys.readouterr().out
    returns = poisonkit.load("hopper-medium-replay").episode_returns
    cleaned = poisonkit.load("hopper-medium-replay-clean.hdf5")
    assert sorted(cleaned.episode_returns) == pytest.approx(sorted(returns)[len(returns) - len(cleaned.episodes) :])
    assert len(cleaned.episodes) == pytest.approx(0.8 * len(returns), abs=1)
    assert cleaned.manifest["details"]["settings"] == {"fraction": 0.2}
    assert {defence for _, defence, _ in read_results("mine-study")} == {"none", "drop-worst"}


def test_example_study_lists_all_four_plugins_beside_builtin_entries(repository, cli):
    text = (repository / "examples/studies/plugins.toml").read_text()
    plugin_options = [part for name in re.findall(r"--plugin (\S+)", text) for part in ("--plugin", repository / name)]
    small_text = truncate_study(text)
    Path("plugins.toml").write_text(small_text.replace("../plugins", str(repository / "examples/plugins")))
    assert "--plugin FILE.py" in cli.run_expecting_error("study", "plugins.toml")
    cli("study", "plugins.toml", *plugin_options)
    results = read_results("plugins-study")
    assert {key for key in results if key[0] != "none"} == {
        (attack, defence, algo)
        for attack in ("sensor-bias sensor=1", "global")
        for defence in ("none", "trim-residuals")
        for algo in ("weighted-bc", "iql")
    }
    page = Path("plugins-study/report.html").read_text()
    assert all(name in page for name in ("sensor-bias", "state_jumps", "trim-residuals", "weighted-bc"))
