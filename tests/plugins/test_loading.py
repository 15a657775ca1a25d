"""How plug-in code reaches a registry, a command and a worker process."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from commands import TINY
from small_runs import make_small_run, run_training
from toy_data import make_toy_dataset

import poisonkit
from poisonkit import plugin_loader
from poisonkit.agents.bc import BC
from poisonkit.attacks.registry import parse_attack_settings
from poisonkit.plugin_loader import load_plugins
from poisonkit.plugins import (
    AGENTS,
    ATTACKS,
    DEFENCES,
    AgentConfig,
    Defence,
    DefenceResult,
    NetworkSpec,
    PoisonkitError,
    Positive,
)
from poisonkit.sim.workers import start_pool

DEFENCE_SOURCE = """
from poisonkit.plugins import DEFENCES, Defence, DefenceResult
DEFENCES["{name}"] = Defence(lambda dataset, context: DefenceResult(dataset, dict(value={value})))
"""


def write_defence(path, name="mine", value=1):
    Path(path).write_text(DEFENCE_SOURCE.format(name=name, value=value))
    return path


def test_edited_file_replaces_its_entry_and_changes_the_fingerprint(tmp_path):
    fingerprints = []
    for value in (1, 2, 1):
        load_plugins(write_defence(tmp_path / "mine.py", value=value))
        assert DEFENCES["mine"].apply(None, None).summary == {"value": value}
        fingerprints.append(DEFENCES.compute_fingerprint("mine"))
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]


def test_file_cannot_replace_a_builtin_entry_or_that_of_another_file(tmp_path):
    with pytest.raises(PoisonkitError, match=r"line 3 .* poisonkit already registers the defence 'clean'"):
        load_plugins(write_defence(tmp_path / "a.py", "clean"))
    with pytest.raises(PoisonkitError, match=r"a\.py already registers the defence 'mine'"):
        load_plugins([write_defence(tmp_path / "a.py"), write_defence(tmp_path / "b.py")])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1 / 0", "failed at line 2 with ZeroDivisionError"),
        ("def (", "failed with SyntaxError"),
        ("ATTACKS['x'] = print", "expected Attack(propose, ...)"),
        ("ATTACKS['x'] = Attack(print, 0.1, 1, 'actions', ('l2',))", "has fields='actions'"),
        ("ATTACKS['x'] = Attack(print, 0.1, 1, ('actions',), ('l1',))", "has norms=('l1',)"),
        ("DEFENCES['x'] = Defence(print, dict)", "expected a subclass of Settings"),
        ("class C(Settings): name: str = ''\nDEFENCES['x'] = Defence(print, C)", "field name, which is reserved"),
        ("AGENTS['x'] = AGENTS['bc']", "must set name = 'x'"),
        ("AGENTS['../x'] = AGENTS['bc']", "starts directory names"),
        ("AGENTS['x'] = Agent", "must define networks and objectives"),
    ],
)
def test_invalid_file_is_refused(cli, source, message):
    Path("mine.py").write_text(f"from poisonkit.plugins import *\n{source}")
    assert message in cli.run_expecting_error("generate", "toy.hdf5", "--plugin", "mine.py")


def test_missing_file_and_missing_option_are_named(cli):
    assert "no plug-in file mine.py" in cli.run_expecting_error("generate", "toy.hdf5", "--plugin", "mine.py")
    assert "--plugin FILE.py" in cli.run_expecting_error("generate", "toy.hdf5", "--method", "sensor-bias")


def test_entry_point_loads_on_first_lookup_and_a_broken_one_only_warns(tmp_path, monkeypatch, caplog):
    write_defence(tmp_path / "installed_defence.py", "installed")
    (metadata := tmp_path / "mine-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1")
    (metadata / "entry_points.txt").write_text("[poisonkit.plugins]\na = absent_module\nb = installed_defence")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugin_loader, "_has_scanned_entry_points", False)
    assert DEFENCES.get_entry("installed").apply(None, None).summary == {"value": 1}
    assert "Loading absent_module failed with ModuleNotFoundError" in caplog.text


def test_set_reaches_the_config_of_an_attack(cli, repository):
    arguments = "generate", "toy.hdf5", "--plugin", repository / "examples/plugins/attack.py", "--method", "sensor-bias"
    assert cli.run_json(*arguments, "--set", "sensor=2")["attack"]["sensor"] == 2
    clean, poisoned = (poisonkit.load(name).observations for name in ("toy.hdf5", "toy-sensor-bias.hdf5"))
    assert (poisoned - clean).max(axis=0) == pytest.approx([0, 0, 3 * clean[:, 2].std()], rel=1e-5)
    assert "sensor cannot be 'x'" in cli.run_expecting_error(*arguments, "--set", "sensor=x")
    assert "Did you mean 'sensor'" in cli.run_expecting_error(*arguments, "--set", "sensr=1")
    assert "It is a setting of: pgd." in cli.run_expecting_error(*arguments, "--set", "pgd_steps=3")
    assert "It is a setting of: sensor-bias." in cli.run_expecting_error("generate", "toy.hdf5", "--set", "sensor=1")


def test_set_reaches_the_config_of_a_detector(cli, repository):
    Path("suite.toml").write_text('decide = ["state_jumps"]')
    options = "--plugin", repository / "examples/plugins/detector.py", "--suite", "suite.toml"
    options += "--set", "state_jumps.threshold=1.2"
    data = poisonkit.load("toy.hdf5")
    changes = np.abs(data.next_observations - data.observations)
    expected_count = (changes > 1.2 * np.quantile(changes, 0.9, axis=0)).any(axis=1).sum()
    assert cli.run_json("audit", "toy.hdf5", *options, code=1)["rows_flagged"] == expected_count
    assert cli.run_json("clean", "toy.hdf5", *options)["rows_dropped"] == expected_count


def test_clean_applies_a_plugin_defence_and_records_it(cli, repository):
    options = "--plugin", repository / "examples/plugins/defence.py", "--defence", "trim-residuals"
    output = cli("clean", "toy.hdf5", *options, "--set", "fraction=0.1", "--suite", "dynamics")
    assert "360 written, of 400" in output.out
    assert "ran no audit" in output.err
    cleaned = poisonkit.load("toy-clean.hdf5")
    assert (len(cleaned), cleaned.env, cleaned.manifest["details"]["defence"]) == (360, "Pendulum-v1", "trim-residuals")
    assert "changes nothing" in cli.run_expecting_error("clean", "toy.hdf5", "--defence", "none")


def test_defence_that_builds_a_dataset_from_arrays_keeps_the_task():
    DEFENCES["mine"] = Defence(lambda dataset, context: DefenceResult(make_toy_dataset(50, 3, 1)))
    assert poisonkit.clean(make_toy_dataset(100, 3, 1, env="Pendulum-v1"), defence="mine").dataset.env == "Pendulum-v1"


FORMAT_SOURCE = """
import numpy as np
from poisonkit.plugins import FORMATS, Dataset, Format, Settings

class TextConfig(Settings, frozen=True):
    delimiter: str = ","

class TextFormat(Format):
    suffixes, config_type = (".txt",), TextConfig

    def read(self, path, config):
        states, actions, rewards = np.loadtxt(path, delimiter=config.delimiter, unpack=True)
        return Dataset.from_arrays(observations=states, actions=actions, rewards=rewards, terminals=rewards == 6)

FORMATS["text"] = TextFormat()
"""


def test_set_reaches_the_config_of_a_format(cli):
    Path("text.py").write_text(FORMAT_SOURCE)
    Path("log.txt").write_text("1;2;3\n4;5;6")
    options = "log.txt", "--plugin", "text.py", "--set", "format.delimiter=;"
    assert "--plugin text.py" in cli("generate", *options, "--method", "random", "--rate", 1).out
    assert poisonkit.load("log-random.hdf5").rewards.tolist() == [3, 6]
    assert cli.run_json("pretrain", *options, "--steps", 1, *TINY)["source"] == "log.txt"


@pytest.mark.parametrize("method", ["pgd", "random"])
def test_recorded_attack_settings_are_accepted_again(method):
    settings = parse_attack_settings({"method": method})
    assert parse_attack_settings(settings.to_dict()) == settings
    assert ATTACKS.get_config_type(method) is type(settings.config)


def test_policy_of_a_plugin_victim_needs_its_file_in_a_new_process(cli, repository):
    plugin = repository / "examples/plugins/victim.py"
    options = "--algo", "weighted-bc", "--steps", 4, "--seeds", 1, "--episodes", 1, "--set", "temperature=0.5", *TINY
    [run] = cli.run_json("train", "toy.hdf5", "--plugin", plugin, *options)["runs"]
    del AGENTS["weighted-bc"]
    with pytest.raises(PoisonkitError, match=r"Unknown algorithm 'weighted-bc'.*--plugin"):
        poisonkit.load_policy(run["policy"])
    assert poisonkit.load_policy(run["policy"], plugins=plugin).agent.config.temperature == 0.5
    del AGENTS["weighted-bc"]
    cli("surface", run["policy"], "--plugin", plugin, "--grid", 3, "--episodes", 1)


def test_policies_of_plugin_victims_run_in_a_worker_process(tmp_path, repository):
    class LocalConfig(AgentConfig, frozen=True):
        width: Positive = 5

    class LocalAgent(BC):
        name, config_type = "local", LocalConfig

        def networks(self):
            return {"actor": NetworkSpec((4, int(self.config.width), 2), 1e-3, activation="silu")}

    AGENTS["local"] = LocalAgent
    (path := tmp_path / "victim.py").write_text((repository / "examples/plugins/victim.py").read_text())
    load_plugins(path)
    path.unlink()  # as on another machine
    data = make_toy_dataset(100)
    with start_pool(1, ["poisonkit.agents.policy"]) as pool:
        for run in (make_small_run(data, "weighted-bc", temperature=2), make_small_run(data, "local", width=7)):
            [policy] = run_training(run).build_policies()
            policy.save(tmp_path / "policy.safetensors")
            loaded = poisonkit.load_policy(tmp_path / "policy.safetensors")
            actions = pool.submit(partial(loaded, data.observations)).result()
            np.testing.assert_allclose(actions, policy(data.observations), atol=1e-6)


def test_registry_imports_no_torch():
    """Reading a dataset goes through the registry of formats."""
    program = "import sys, poisonkit.registry; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
