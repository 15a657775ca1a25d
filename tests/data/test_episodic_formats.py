"""Properties that hold for every format that stores whole episodes."""

import pickle

import numpy as np
import pytest
from dataset_files import assert_holds
from episode_files import EPISODE_WRITERS, make_episode_arrays

from poisonkit import PoisonkitError, generate, load, save
from poisonkit.data.extra_keys import read_extra_keys
from poisonkit.data.formats.registry import detect_format
from poisonkit.data.ground_truth import GroundTruth, get_truth_path

VARIANTS = ("robomimic-raw", "maniskill-states", "d3rlpy-tuple", "minari-parquet", "lerobot-v2.0")
for_every_layout = pytest.mark.parametrize("label", EPISODE_WRITERS)
for_main_layouts = pytest.mark.parametrize("label", [label for label in EPISODE_WRITERS if label not in VARIANTS])
ARRAYS = make_episode_arrays()


@pytest.fixture
def source(label, tmp_path):
    return EPISODE_WRITERS[label][1](tmp_path, ARRAYS)


@pytest.fixture
def out(source):
    return source.with_name(f"copy-v0{source.suffix}")


def assert_equal_transitions(actual, expected):
    assert actual.content_hash == expected.content_hash
    np.testing.assert_array_equal(actual.episode_ends, expected.episode_ends)
    assert (actual.schema.fields, actual.column_names) == (expected.schema.fields, expected.column_names)


@for_every_layout
def test_the_stored_fields_are_read(label, source):
    name, _, fields = EPISODE_WRITERS[label]
    dataset = pickle.loads(pickle.dumps(load(source)))  # as a worker process receives it
    assert (detect_format(source), dataset.episodes.lengths.tolist()) == (name, [6, 4, 6, 2, 6])
    assert_holds(dataset, ARRAYS, fields)
    assert dataset.schema.fields - {"terminals", "timeouts"} == fields - {"terminals"}
    assert dataset.terminals.any() == ("terminals" in fields)


@for_main_layouts
def test_discrete_actions_are_read_and_written(label, tmp_path):
    arrays = make_episode_arrays(is_discrete=True)
    source = EPISODE_WRITERS[label][1](tmp_path, arrays)
    dataset, out = load(source), source.with_name(f"copy-v0{source.suffix}")
    assert dataset.categories == (range(-1, 4) if "minari" in label else range(3))
    assert (dataset.actions + dataset.categories.start).tolist() == arrays["actions"].tolist()
    save(dataset.replace(actions=np.ones_like(dataset.actions)), out)
    assert (load(out).categories, set(load(out).actions[:, 0])) == (dataset.categories, {1})


@pytest.mark.parametrize(
    "rows", [[1, 2, 4, 5, 6, 8, 9, *range(16, 24)], [*range(10), *range(6), *range(10, 18)]], ids=["cut", "repeated"]
)
@for_every_layout
def test_a_copy_has_the_changed_transitions_and_the_other_keys_of_its_rows(label, rows, source, out):
    original = load(source)
    changed = original.take_rows(np.array(rows))
    changed = changed.replace(
        **{key: -getattr(changed, key) for key in ("observations", "next_observations", "actions")}
    )
    save(changed, out)
    copy = load(out)
    assert copy.layout.format == original.layout.format
    assert_equal_transitions(copy, changed)
    source_extras, extras = (dict(read_extra_keys(dataset.layout)) for dataset in (original, copy))
    assert extras.keys() == source_extras.keys()
    for key in extras.keys() & {"row", "infos/row", "qpos", "next_qpos", "env_states/actors/cube"}:
        np.testing.assert_array_equal(extras[key], source_extras[key][rows], strict=True)


@for_main_layouts
def test_moved_episode_boundaries_are_written(label, source, out):
    """An episode is split in one copy, and joined again in the next."""
    original = load(source)
    format, split_path = original.layout.format, out.with_name(f"split-v0{source.suffix}")
    save(
        original.take_rows(np.array([0, 1, 2, 23, 3, 4, 5])).take_rows(np.array([0, 1, 2, 4, 5, 6])),
        split_path,
        format=format,
    )
    split = load(split_path)
    assert split.episodes.lengths.tolist() == [3, 3]
    first = original.select_rows(np.arange(24) < 6)
    joined = split.replace(timeouts=first.timeouts, has_next=first.has_next, next_observations=first.next_observations)
    save(joined, out, format=format)
    assert_equal_transitions(load(out), first)


@for_main_layouts
def test_generate_writes_the_format_of_its_source_with_a_manifest(label, source, out):
    save(load(source), out)
    generate(source, method="random", out=out, force=True)
    copy, original = load(out), load(source)
    assert (copy.layout.format, copy.manifest["action"]) == (original.layout.format, "poisoned")
    assert copy.content_hash != original.content_hash
    assert GroundTruth.load(get_truth_path(out)).restore_source(copy).content_hash == original.content_hash
    with pytest.raises(PoisonkitError, match=r"never replaced|does not replace|would replace"):
        save(copy, source, format=copy.layout.format, force=True)


@for_main_layouts
def test_a_flat_copy_has_equal_transitions(label, source, tmp_path):
    save(load(source), tmp_path / "flat.hdf5", format="hdf5")
    assert_equal_transitions(load(tmp_path / "flat.hdf5"), load(source))


@for_main_layouts
def test_a_truncated_file_is_named(label, source):
    suffixes = (".hdf5", ".parquet", ".arrow")
    path = source if source.is_file() else max(each for each in source.rglob("*") if each.suffix in suffixes)
    for size, cause in [(path.stat().st_size * 3 // 5, "truncated"), (0, "(empty|truncated)")]:
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(PoisonkitError, match=rf"{path.name} is {cause}"):
            load(source)
