"""Files laid out as other projects write them."""

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from dataset_files import assert_same_arrays, read_flat, write_flat
from minari.data_collector import EpisodeBuffer
from toy_data import make_toy_arrays

from poisonkit import load, save


def test_a_d3rlpy_v1_dump_is_read_and_written_back_unchanged(tmp_path):
    arrays = make_toy_arrays(30, 3, 1, horizon=10, terminal_rate=0)
    dump = {key: arrays[key] for key in ("observations", "actions", "rewards")} | {
        "terminals": np.zeros(30, np.float32),
        "episode_terminals": arrays["timeouts"].astype(np.float32),
        "discrete_action": False,
        "version": "1.0",
    }
    source = write_flat(tmp_path / "dump.h5", dump)
    dataset = load(source, env="Pendulum-v1")
    assert (np.flatnonzero(dataset.timeouts).tolist(), dataset.terminals.sum()) == ([9, 19, 29], 0)
    save(dataset, tmp_path / "copy.h5")
    assert_same_arrays(read_flat(tmp_path / "copy.h5"), read_flat(source))


@pytest.mark.filterwarnings("ignore::UserWarning")  # minari asks for an author and a code link
def test_a_dataset_created_by_minari_keeps_its_episode_attributes(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    rng = np.random.default_rng(0)
    buffers = [
        EpisodeBuffer(
            seed=step_count,
            observations=rng.uniform(-1, 1, (step_count + 1, 3)).astype(np.float32),
            actions=rng.uniform(-2, 2, (step_count, 1)).astype(np.float32),
            rewards=np.arange(step_count, dtype=float),
            terminations=np.zeros(step_count, bool),
            truncations=np.arange(step_count) == step_count - 1,
            infos={"success": np.arange(step_count + 1) == step_count},
        )
        for step_count in (4, 6)
    ]
    options = {"env": gymnasium.make("Pendulum-v1"), "ref_min_score": -9.0, "ref_max_score": 3.0}
    minari.create_dataset_from_buffers("source-v0", buffers, **options)

    dataset = load("source-v0")
    assert (dataset.env, dataset.reference_scores, dataset.episode_returns.tolist()) == (
        "Pendulum-v1",
        (-9, 3),
        [6, 15],
    )
    save(dataset, tmp_path / "copy-v0")
    source_path, copy_path = (tmp_path / name / "data" / "main_data.hdf5" for name in ("source-v0", "copy-v0"))
    with h5py.File(source_path) as source, h5py.File(copy_path) as copy:
        assert dict(source["episode_1"].attrs).items() <= dict(copy["episode_1"].attrs).items()
        assert copy["episode_1"].attrs["rewards_sum"] == 15
        assert copy["episode_1/infos/success"][:].tolist() == [False] * 6 + [True]
    assert minari.load_dataset("copy-v0").total_steps == 10
