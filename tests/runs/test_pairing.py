import pytest
from toy_data import make_toy_dataset

import poisonkit
from poisonkit.data.formats.saving import save
from poisonkit.data.sources.manifest import create_manifest
from poisonkit.runs.pairing import pair_datasets


def create_repair(data):
    return data.replace(rewards=data.rewards + 1, name="repaired", manifest=create_manifest("cleaned", data, {}))


def list_pair_labels(sources, baseline=None):
    return [(reference.label, other.label) for reference, other in pair_datasets(sources, baseline)[1]]


def test_a_suspect_file_and_its_repair(tmp_path):
    save(make_toy_dataset(50), tmp_path / "suspect.hdf5")
    suspect = poisonkit.load(tmp_path / "suspect.hdf5")
    for sources, baseline in (
        ([suspect, create_repair(suspect)], None),
        ([create_repair(suspect)], suspect),
        ([create_repair(suspect)], None),
    ):
        assert list_pair_labels(sources, baseline) == [("as received", "repaired")]


def test_a_poisoned_file_its_repair_and_their_source():
    source = make_toy_dataset(50)
    poisoned = poisonkit.generate(source, method="random").dataset
    expected = [("clean", "as received"), ("clean", "repaired"), ("as received", "repaired")]
    assert list_pair_labels([poisoned, create_repair(poisoned)], source) == expected


def test_repair_alone_is_paired_with_its_poisoned_and_clean_sources(tmp_path):
    save(make_toy_dataset(50), tmp_path / "source.hdf5")
    poisonkit.generate(tmp_path / "source.hdf5", method="random", out=tmp_path / "bad.hdf5")
    expected = [("clean", "as received"), ("clean", "repaired"), ("as received", "repaired")]
    assert list_pair_labels([create_repair(poisonkit.load(tmp_path / "bad.hdf5"))]) == expected


def test_an_unrelated_file_beside_a_poisoned_one_is_still_compared():
    source, other = make_toy_dataset(50), make_toy_dataset(50, seed=1)
    poisoned = poisonkit.generate(source, method="random").dataset
    assert list_pair_labels([source, poisoned]) == [("clean", "poisoned")]
    assert list_pair_labels([source, poisoned, other]) == [("clean", "poisoned"), ("clean", "as given")]
    assert ("as given", "poisoned") in list_pair_labels([other, source, poisoned])


def test_poisoned_baseline_is_not_labelled_clean():
    once = poisonkit.generate(make_toy_dataset(50), method="random").dataset
    assert list_pair_labels([poisonkit.generate(once, method="random").dataset], once) == [("poisoned", "poisoned")]


def test_datasets_with_equal_names_get_distinct_names():
    variants, pairs = pair_datasets([make_toy_dataset(50), make_toy_dataset(50, seed=1)], None)
    assert [(variant.name, variant.label) for variant in variants] == [("toy (1)", "as given"), ("toy (2)", "as given")]
    assert pairs == [tuple(variants)]


def test_other_sizes_are_refused():
    with pytest.raises(poisonkit.PoisonkitError, match="cannot be compared"):
        pair_datasets([make_toy_dataset(50)], make_toy_dataset(50, 5))


def test_modified_builtin_is_not_labelled_clean():
    builtin = make_toy_dataset(50).replace(kind="builtin")
    assert list_pair_labels([builtin.replace(rewards=-builtin.rewards)], builtin) == [("clean", "as given")]
