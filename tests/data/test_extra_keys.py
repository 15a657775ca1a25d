import numpy as np
import pytest
from dataset_files import read_flat, write_flat, write_minari
from toy_data import make_toy_arrays

import poisonkit

ARRAYS = make_toy_arrays(20, horizon=10, terminal_rate=0)
KEEP = np.arange(20) != 3  # leaves episodes of 3, 6 and 10 rows
suffixes = pytest.mark.parametrize("suffix", [".npz", ".hdf5"])


def make_mask(row_count, *rows):
    return np.isin(np.arange(row_count), rows)


@suffixes
@pytest.mark.parametrize(
    ("key", "before", "after"),
    [
        ("episode_ends", [10, 20], [3, 9, 19]),
        ("meta/last_rows", [9, 19], [2, 8, 18]),
        ("episode_starts", [0, 10], [0, 3, 9]),
        ("episode_offsets", [0, 10, 20], [0, 3, 9, 19]),
        ("episode_starts", make_mask(20, 0, 10), make_mask(19, 0, 3, 9)),
        ("is_last", make_mask(20, 9, 19)[:, None], make_mask(19, 2, 8, 18)[:, None]),
        ("success", make_mask(20, 9, 19), make_mask(19, 8, 18)),
    ],
)
def test_episode_boundaries_follow_dropped_rows(tmp_path, caplog, suffix, key, before, after):
    source = poisonkit.load(write_flat(tmp_path / f"source{suffix}", ARRAYS | {key: before}))
    poisonkit.save(source.select_rows(KEEP), tmp_path / f"out{suffix}")
    np.testing.assert_array_equal(read_flat(tmp_path / f"out{suffix}")[key], np.array(after), strict=True)
    assert not caplog.text


@suffixes
def test_another_per_episode_key_is_copied_with_a_notice(tmp_path, caplog, suffix):
    source = poisonkit.load(write_flat(tmp_path / f"source{suffix}", ARRAYS | {"seeds": [7, 8], "gain": [1, 2, 3]}))
    poisonkit.save(source.select_rows(KEEP), tmp_path / f"out{suffix}")
    assert read_flat(tmp_path / f"out{suffix}")["seeds"].tolist() == [7, 8]
    assert "'seeds' is copied unchanged" in caplog.text
    assert "gain" not in caplog.text


@suffixes
def test_timestamps_are_kept(tmp_path, suffix):
    timestamps = np.datetime64("2024-01-01T00:00:00") + np.arange(20)
    source = poisonkit.load(write_flat(tmp_path / "source.npz", ARRAYS | {"timestamp": timestamps}))
    poisonkit.save(source.select_rows(KEEP), tmp_path / f"out{suffix}")
    np.testing.assert_array_equal(read_flat(tmp_path / f"out{suffix}")["timestamp"], timestamps[KEEP], strict=True)


@suffixes
def test_keys_that_hold_unpoisoned_values_are_named_and_can_be_dropped(tmp_path, caplog, suffix):
    exact = make_toy_arrays(200, dtype=np.float64)
    arrays = make_toy_arrays(200) | {
        "infos/qpos": np.column_stack([np.arange(200), exact["observations"][:, :2]]),
        "infos/qvel": exact["observations"][:, 2:],
        "infos/reward_forward": exact["next_observations"][:, 0] / 2,
        "infos/contact": np.zeros(200),
        "episode_returns": poisonkit.load(exact).episode_returns,
    }
    source, out = write_flat(tmp_path / f"source{suffix}", arrays), tmp_path / f"out{suffix}"
    for fields, expected in {"rewards": ["episode_returns"], "actions": []}.items():
        assert poisonkit.generate(source, method="random", fields=fields).summary["unpoisoned_keys"] == expected
    assert poisonkit.generate(source, method="random").summary["unpoisoned_keys"] == ["infos/qpos", "infos/qvel"]
    assert "--drop-keys infos/qpos,infos/qvel" in caplog.text

    result = poisonkit.generate(source, method="random", drop_keys="infos/qpos,infos/qvel", out=out)
    assert result.summary["unpoisoned_keys"] == []
    assert arrays.keys() - read_flat(out).keys() == {"infos/qpos", "infos/qvel"}
    poisonkit.generate(source, method="random", drop_keys="infos", out=out, force=True)
    assert read_flat(out).keys() == {*exact, "episode_returns"}
    with pytest.raises(poisonkit.PoisonkitError, match="Did you mean 'infos/qpos'"):
        poisonkit.generate(source, method="random", drop_keys="infos/qpo")


def test_a_minari_info_is_dropped_before_and_after_the_step(tmp_path):
    import minari

    source = write_minari(tmp_path / "source-v0", ARRAYS)
    for name in ("flat.npz", "out-v0"):
        poisonkit.generate(source, method="random", drop_keys="infos/row", out=tmp_path / name)
    assert read_flat(tmp_path / "flat.npz").keys() == ARRAYS.keys()
    assert not any(episode.infos for episode in minari.MinariDataset(tmp_path / "out-v0" / "data"))
