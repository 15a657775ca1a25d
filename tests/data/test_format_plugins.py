"""A format in a plug-in file works wherever the built-in formats do."""

import json

import numpy as np
import pytest
from dataset_files import assert_holds, write_flat
from toy_data import make_toy_arrays

from poisonkit import PoisonkitError, generate, inspect, load, save
from poisonkit.data.formats.base import Format
from poisonkit.data.formats.registry import FORMATS, detect_format, get_default_suffix
from poisonkit.data.ground_truth import GroundTruth
from poisonkit.data.sources.manifest import find_clean_source
from poisonkit.data.sources.resolve import get_source_stem, split_format_settings
from poisonkit.plugin_loader import load_plugins

PLUGIN = """
import json

from poisonkit.plugins import FORMATS, Dataset, Format, Settings, export_arrays


class JsonConfig(Settings):
    encoding: str = "utf-8"
    decimals: int | None = None


class JsonFormat(Format):
    suffixes = (".json",)
    config_type = JsonConfig

    def read(self, path, config):
        return Dataset.from_arrays(json.loads(path.read_text(config.encoding)), name=path.name)

    def write(self, dataset, path, config):
        arrays = dict(export_arrays(dataset))
        if config.decimals is not None:
            arrays["rewards"] = arrays["rewards"].round(config.decimals)
        document = {key: values.tolist() for key, values in arrays.items()} | dataset.encode_records()
        path.write_text(json.dumps(document), config.encoding)


FORMATS["json"] = JsonFormat()
"""
ARRAYS = make_toy_arrays(40, 3, 1, horizon=10) | {"infos/row": np.arange(40)}


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    yield tmp_path / "plugin.py"
    FORMATS.pop("json", None)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "logs.json").write_text(json.dumps({key: values.tolist() for key, values in ARRAYS.items()}))
    return tmp_path / "logs.json"


def test_load_uses_the_format_once_its_plugin_is_loaded(plugin, source):
    with pytest.raises(PoisonkitError, match="load a plug-in that adds its format"):
        load(source)
    dataset = load(source, plugins=plugin)
    assert_holds(dataset, ARRAYS)
    assert (dataset.name, dataset.kind, dataset.path) == ("logs.json", "path", source)
    assert (get_source_stem(source), get_default_suffix(str(source))) == ("logs", ".json")
    assert inspect(source).summary["format"] == "json"


def test_a_poisoned_copy_has_its_manifest_extra_keys_and_ground_truth(plugin, source, tmp_path):
    load_plugins(plugin)
    for seed in (0, 1):
        generate(source, method="random", rate=0.2, seed=seed, out=tmp_path / "bad.json", format="json", force=True)
    assert json.loads((tmp_path / "bad.json").read_text())["infos/row"] == list(range(40))
    poisoned = load(tmp_path / "bad.json")
    assert (poisoned.manifest["details"]["seed"], find_clean_source(poisoned).path) == (1, source)
    assert_holds(GroundTruth.load(tmp_path / "bad.truth.npz").restore_source(poisoned), ARRAYS)


def test_settings_reach_the_config_of_read_and_write(plugin, tmp_path):
    path = tmp_path / "out.json"
    save(load(ARRAYS), path, settings={"encoding": "utf-16"}, plugins=plugin)
    assert path.read_text("utf-16").startswith('{"observations"')
    assert_holds(load(path, settings={"encoding": "utf-16"}), ARRAYS)
    with pytest.raises(PoisonkitError, match="Did you mean 'encoding'"):
        load(path, settings={"encodng": "utf-16"})
    with pytest.raises(PoisonkitError, match="the source is not a path"):
        load(ARRAYS, settings={"encoding": "utf-16"})


def test_each_setting_goes_to_the_format_that_declares_it(plugin, source):
    load_plugins(plugin)
    settings = {"encoding": "ascii"}
    assert split_format_settings(settings, source, "out.hdf5", None) == (settings, {})
    assert split_format_settings(settings, ARRAYS, "out.json", None) == ({}, settings)
    with pytest.raises(PoisonkitError, match="Unknown format setting 'encoding'"):
        split_format_settings(settings, ARRAYS, "out.npz", None)


def test_an_output_that_loses_values_is_not_written(plugin, tmp_path):
    with pytest.raises(PoisonkitError, match="'json' does not preserve the transition values of arrays"):
        save(load(ARRAYS), tmp_path / "out.json", settings={"decimals": 2}, plugins=plugin)
    assert list(tmp_path.iterdir()) == [plugin]


@pytest.mark.parametrize(
    ("name", "format", "message"),
    [
        ("logs.json", None, "is not poisonkit's output"),
        ("out.hdf5", "json", "End it in .json"),
        ("out.json", "hdf5", "End it in .hdf5"),
        ("out.json", "jsno", "Did you mean 'json'"),
    ],
)
def test_an_unsuitable_output_is_refused(plugin, source, name, format, message):
    with pytest.raises(PoisonkitError, match=message):
        save(load(ARRAYS), source.with_name(name), format=format, force=True, plugins=plugin)


def test_a_read_only_format_can_specialise_a_built_in_one(tmp_path, monkeypatch):
    class DemonstrationFormat(Format):
        def can_read(self, path):
            return b"demo_0" in path.read_bytes()

        def read(self, path, config):
            return ARRAYS

    monkeypatch.setitem(FORMATS, "demo", DemonstrationFormat())
    paths = write_flat(tmp_path / "demo.hdf5", {"demo_0": [1]}), write_flat(tmp_path / "flat.hdf5", ARRAYS)
    assert [detect_format(path) for path in paths] == ["demo", "hdf5"]
    with pytest.raises(PoisonkitError, match="returned a dict; expected a Dataset"):
        load(paths[0])
    with pytest.raises(PoisonkitError, match="'demo' is read-only"):
        save(load(ARRAYS), tmp_path / "out", format="demo")
    with pytest.raises(PoisonkitError, match="expected an instance"):
        FORMATS["other"] = DemonstrationFormat
