import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from episode_files import make_episode_arrays, write_lerobot

from poisonkit import PoisonkitError, load, save

ARRAYS = make_episode_arrays()  # episodes start at rows 0, 6, 10, 16 and 18
VIDEOS = "videos/observation.images.top"
SAMPLE = Path(os.environ.get("POISONKIT_SAMPLES", "samples"), "lerobot", "gr1")  # NVIDIA's Isaac-GR00T demo data


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_frames(directory):
    return pq.read_table(sorted(directory.glob("data/*/*.parquet"))).to_pydict()


def update_info(directory, **changes):
    path = directory / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_columns_are_named_and_video_is_reported(tmp_path):
    dataset = load(write_lerobot(tmp_path, ARRAYS, has_video=True))
    assert dataset.schema.get_column_names("observations")[2] == "observation.state[joint2]"
    assert dataset.layout.notes == ("Images and video are not audited: 'observation.images.top'.",)
    assert dataset.timestamps[5:8] == pytest.approx([0.5, 0, 0.1])


def test_a_version_2_copy_renumbers_episodes_videos_splits_and_statistics(tmp_path):
    dataset = load(write_lerobot(tmp_path, ARRAYS, has_video=True))
    save(
        dataset.replace(actions=2 * dataset.actions).select_rows(dataset.episodes.row_episodes != 1), tmp_path / "copy"
    )
    copy = tmp_path / "copy"
    info, frames = json.loads((copy / "meta/info.json").read_text()), read_frames(copy)
    assert (info["total_episodes"], info["total_frames"], info["splits"]) == (4, 20, {"train": "0:2", "test": "2:4"})
    assert (frames["index"], frames["episode_index"][5:7], frames["row"][5:7]) == ([*range(20)], [0, 1], [5, 10])
    assert read_lines(copy / "meta/episodes.jsonl")[1] == {"episode_index": 1, "tasks": ["task 2"], "length": 6}
    assert (copy / VIDEOS / "chunk-000/episode_000001.mp4").read_text() == f"{VIDEOS}/chunk-001/episode_000002.mp4"
    assert (len(list(copy.rglob("*.mp4"))), (copy / "README.md").read_text()) == (4, "A licence.")
    statistics, actions = read_lines(copy / "meta/episodes_stats.jsonl")[1]["stats"]["action"], ARRAYS["actions"][10:16]
    assert statistics["std"] == pytest.approx(2 * actions.std(axis=0))
    assert (statistics["q50"], statistics["count"]) == (pytest.approx(2 * np.median(actions, axis=0)), [6])


def test_a_version_3_copy_keeps_each_episode_at_its_position_in_the_video(tmp_path):
    dataset = load(write_lerobot(tmp_path, ARRAYS, "v3.0", has_video=True))
    save(dataset.select_rows(np.isin(dataset.episodes.row_episodes, [1, 4])), tmp_path / "copy")
    episodes = pq.read_table(tmp_path / "copy/meta/episodes/chunk-000/file-000.parquet").to_pydict()
    assert (episodes["dataset_from_index"], episodes["dataset_to_index"]) == ([0, 4], [4, 10])
    assert (episodes[f"{VIDEOS}/file_index"], episodes[f"{VIDEOS}/from_timestamp"]) == ([0, 2], [1, 4])
    assert sorted(path.name for path in (tmp_path / "copy").rglob("*.mp4")) == ["file-000.mp4", "file-002.mp4"]
    statistics = json.loads((tmp_path / "copy/meta/stats.json").read_text())["action"]
    assert statistics["mean"] == pytest.approx(ARRAYS["actions"][[*range(6, 10), *range(18, 24)]].mean(axis=0))


def test_without_video_a_cut_restarts_frame_indices_and_timestamps(tmp_path):
    save(load(write_lerobot(tmp_path, ARRAYS)).select_rows(np.arange(24) != 2), tmp_path / "copy")
    frames = read_frames(tmp_path / "copy")
    assert (frames["frame_index"][:6], frames["next.truncated"][:3]) == ([0, 1, 0, 1, 2, 0], [False, True, False])
    assert frames["timestamp"][:5] == pytest.approx([0, 0.1, 0, 0.1, 0.2])


def test_with_video_only_whole_episodes_are_dropped(tmp_path):
    dataset = load(write_lerobot(tmp_path, ARRAYS, has_video=True))
    assert dataset.layout.requires_whole_episodes
    with pytest.raises(PoisonkitError, match="episode 2 is not a whole episode"):
        save(dataset.select_rows(np.arange(24) != 12), tmp_path / "cut")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_path": "../robot/data/chunk-000/episode_000000.parquet"}, "outside that directory"),
        ({"data_path": "/data/{episode_index}.parquet"}, "outside that directory"),
        ({"data_path": "{episode_index.real}.parquet"}, "gives no path"),
        ({"data_path": "{file_index}.parquet"}, "gives no path"),
        ({"data_path": "data/{episode_index}.parquet"}, r"0\.parquet is missing"),
        ({"data_path": "data/chunk-000/episode_000000.parquet"}, "has 0 rows of episode 1, but the metadata lists 4"),
        ({"total_episodes": 6}, "5 entries for 5 episodes, but total_episodes"),
        ({"total_episodes": 10**9}, "the limit is"),
        ({"codebase_version": "v1.6"}, "expected v2.0, v2.1, v3.0"),
        ({"features": None}, r"info\.json is truncated or damaged"),
    ],
)
def test_inconsistent_metadata_is_explained(changes, message, tmp_path):
    source = write_lerobot(tmp_path, ARRAYS)
    update_info(source, **changes)
    with pytest.raises(PoisonkitError, match=message):
        load(source)


def test_a_video_path_cannot_leave_the_directory(tmp_path):
    source = write_lerobot(tmp_path, ARRAYS, has_video=True)
    update_info(source, video_path="../{episode_index}.mp4")
    with pytest.raises(PoisonkitError, match="outside that directory"):
        save(load(source), tmp_path / "copy")
    assert [path.name for path in tmp_path.iterdir()] == ["robot"]


def test_links_may_lead_to_the_blobs_of_a_hugging_face_cache_but_not_elsewhere(tmp_path, caplog):
    source, repository = write_lerobot(tmp_path, ARRAYS, has_video=True), tmp_path / "hub" / "datasets--lab--robot"
    snapshot = repository / "snapshots" / "0a1b"
    (repository / "blobs").mkdir(parents=True)
    for index, path in enumerate(path for path in source.rglob("*") if path.is_file()):
        link = snapshot / path.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.copy(path, repository / "blobs" / str(index)))
    (snapshot / "notes.txt").symlink_to(source / "README.md")
    save(load(snapshot), tmp_path / "copy")
    assert load(tmp_path / "copy").content_hash == load(source).content_hash
    assert not any(path.is_symlink() or path.name == "notes.txt" for path in (tmp_path / "copy").rglob("*"))
    assert "notes.txt is not a file inside the dataset" in caplog.text
    shutil.rmtree(snapshot / "data")
    (snapshot / "data").symlink_to(source / "data")
    with pytest.raises(PoisonkitError, match="outside the dataset"):
        load(snapshot)


def test_force_keeps_a_copy_to_which_a_file_was_added(tmp_path):
    dataset = load(write_lerobot(tmp_path, ARRAYS))
    save(dataset, tmp_path / "copy")
    (tmp_path / "copy" / "notes.txt").touch()
    with pytest.raises(PoisonkitError, match="does not replace"):
        save(dataset, tmp_path / "copy", force=True)


@pytest.mark.skipif(not SAMPLE.exists(), reason="$POISONKIT_SAMPLES has no lerobot/gr1")
def test_a_real_dataset_is_copied_with_equal_tables(tmp_path):
    dataset = load(SAMPLE)
    assert (len(dataset), dataset.schema.sizes, dataset.terminals.sum()) == (2096, (44, 44), 5)
    save(dataset, tmp_path / "copy")
    for path in SAMPLE.glob("data/*/*.parquet"):
        assert pq.read_table(tmp_path / "copy" / path.relative_to(SAMPLE)).equals(pq.read_table(path))
