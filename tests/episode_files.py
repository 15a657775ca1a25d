"""Writes episodes in the layouts of other projects, independently of poisonkit's code.

Each writer takes a directory and flat arrays with D4RL's keys, and returns the path to load. A key or column `row`
holds the flat row index, so that a test can follow it into a copy.
"""

import json
from functools import partial

import h5py
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def split_episodes(arrays):
    """Yield each episode's arrays, with `states` (one more than steps) and `row`."""
    stops = [*np.flatnonzero((arrays["terminals"] | arrays["timeouts"])[:-1]) + 1, len(arrays["actions"])]
    for start, stop in zip([0, *stops], stops, strict=False):
        episode = {key: values[start:stop] for key, values in arrays.items()} | {"row": np.arange(start, stop)}
        yield episode | {"states": np.concatenate([episode["observations"], episode["next_observations"][-1:]])}


def make_images(rows):
    return np.broadcast_to(rows[:, None, None, None], (len(rows), 4, 4, 3)).astype(np.uint8)


def write_robomimic(directory, arrays, is_raw=False):
    with h5py.File(directory / "demo.hdf5", "w") as file:
        file.create_group("data").attrs.update(total=len(arrays["actions"]), env_args='{"env_name": "Lift"}')
        for number, episode in enumerate(split_episodes(arrays)):
            group = file.create_group(f"data/demo_{number}")
            group.attrs.update(num_samples=len(episode["row"]), model_file=f"<mujoco {number}/>")
            group.update(actions=episode["actions"], row=episode["row"], states=episode["observations"])
            if is_raw:
                continue
            group.update(rewards=episode["rewards"], dones=episode["terminals"].astype(np.int64))
            for name, field in [("obs", "observations"), ("next_obs", "next_observations")]:
                group.update({f"{name}/eef": episode[field][:, :1], f"{name}/object": episode[field][:, 1:]})
                group.create_dataset(f"{name}/image", data=make_images(episode["row"]), compression="gzip")
        names = np.array([f"demo_{index}" for index in range(number + 1)], "S")
        file.update({"mask/train": names[::2], "mask/valid": names[1::2]})
    return directory / "demo.hdf5"


def write_maniskill(directory, arrays, has_observations=True):
    entries = []
    with h5py.File(directory / "trajectory.state.h5", "w") as file:
        for number, episode in enumerate(split_episodes(arrays)):
            group = file.create_group(f"traj_{number}")
            group.update({key: episode[key] for key in ("actions", "rewards", "row")}, success=episode["terminals"])
            group.update(terminated=episode["terminals"], truncated=episode["timeouts"])
            group["env_states/actors/cube"] = episode["states"]
            if has_observations:
                group["obs"] = episode["states"]
            else:
                group.create_group("obs")
            entries.append({"episode_id": number, "episode_seed": 100 + number, "elapsed_steps": len(episode["row"])})
    index = {"env_info": {"env_id": "PickCube-v1"}, "episodes": entries}
    (directory / "trajectory.state.json").write_text(json.dumps(index))
    return directory / "trajectory.state.h5"


def write_d3rlpy(directory, arrays, is_tuple=False):
    with h5py.File(directory / "buffer.h5", "w") as file:
        for number, episode in enumerate(split_episodes(arrays)):
            states = episode["observations"]
            parts = {"_0": states[:, :1], "_1": states[:, 1:]} if is_tuple else {"": states}
            file.update({f"observations_{number}{suffix}": values for suffix, values in parts.items()})
            file[f"actions_{number}"], file[f"rewards_{number}"] = episode["actions"], episode["rewards"][:, None]
            file[f"terminated_{number}"] = episode["terminals"][-1]
        file.update(
            columns=["observations", "actions", "rewards", "terminated"], num_episodes=number + 1, version="2.1"
        )
    return directory / "buffer.h5"


def write_ogbench(directory, arrays):
    episodes = list(split_episodes(arrays))
    states = np.concatenate([episode["states"] for episode in episodes])
    actions = np.concatenate([np.concatenate([each["actions"], each["actions"][:1]]) for each in episodes])
    flags = np.concatenate([np.arange(len(each["states"])) == len(each["row"]) for each in episodes])
    np.savez_compressed(
        directory / "cube-v0.npz", observations=states, actions=actions, terminals=flags, qpos=states, qvel=-states
    )
    return directory / "cube-v0.npz"


def write_stable_baselines(directory, arrays):
    episodes = list(split_episodes(arrays))
    np.savez(
        directory / "expert.npz",
        obs=arrays["observations"],
        actions=arrays["actions"],
        rewards=arrays["rewards"],
        episode_returns=[episode["rewards"].sum(dtype=float) for episode in episodes],
        episode_starts=np.concatenate([episode["row"] == episode["row"][0] for episode in episodes]),
    )
    return directory / "expert.npz"


def write_imitation_npz(directory, arrays):
    episodes = list(split_episodes(arrays))
    np.savez(
        directory / "rollouts.npz",
        obs=np.concatenate([episode["states"] for episode in episodes]),
        acts=arrays["actions"],
        rews=arrays["rewards"],
        infos=np.array([{}] * len(arrays["actions"])),
        terminal=np.ones(len(episodes), bool),
        indices=[episode["row"][0] for episode in episodes[1:]],
    )
    return directory / "rollouts.npz"


def write_imitation(directory, arrays):
    rows = [
        {
            "obs": list(episode["states"]),
            "acts": list(episode["actions"]),
            "infos": [json.dumps({"row": int(row)}) for row in episode["row"]],
            "terminal": True,
            "rews": episode["rewards"],
        }
        for episode in split_episodes(arrays)
    ]
    table, path = pa.Table.from_pylist(rows), directory / "rollouts"
    path.mkdir()
    with pa.ipc.new_stream(str(path / "data-00000-of-00001.arrow"), table.schema) as writer:
        writer.write_table(table)
    (path / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    (path / "dataset_info.json").write_text(json.dumps({"features": dict.fromkeys(table.column_names, "")}))
    return path


def write_rllib(directory, arrays, is_packed=False):
    """Each episode is cut into two chunks, which lie in different files, as parallel environments cause."""
    for part in (0, 1):
        rows = []
        for number, episode in enumerate(split_episodes(arrays)):
            steps = np.array_split(np.arange(len(episode["row"])), 2)[part]
            rows += (_pack_chunk if is_packed else _list_steps)(f"id{number}", episode, steps) if len(steps) else []
        (directory / "recording" / f"run-{part}").mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(rows), directory / "recording" / f"run-{part}" / "0_000000.parquet")
    return directory / "recording"


def _list_steps(episode_id, episode, steps):
    keys = {"obs": "observations", "new_obs": "next_observations", "terminateds": "terminals", "truncateds": "timeouts"}
    keys |= {key: key for key in ("actions", "rewards", "row")}
    return [
        {"eps_id": episode_id, "agent_id": None} | {key: episode[keys[key]][step] for key in keys} for step in steps
    ]


def _pack_chunk(episode_id, episode, steps):
    start, stop = int(steps[0]), int(steps[-1]) + 1
    lookback = min(start, 1)

    def create_buffer(values, extra_count=0):
        data = [
            {b"nd": True, b"type": value.dtype.str, b"kind": b"", b"shape": value.shape, b"data": value.tobytes()}
            for value in values[start - lookback : stop + extra_count]
        ]
        return {"data": data, "lookback": lookback, "finalized": False, "space": None}

    chunk = {
        "id_": episode_id,
        "agent_id": None,
        "observations": create_buffer(episode["states"], 1),
        "actions": create_buffer(episode["actions"]),
        "rewards": create_buffer(episode["rewards"]),
        "infos": create_buffer(episode["states"], 1),
        "extra_model_outputs": {"row": create_buffer(episode["row"])},
        "is_terminated": bool(episode["terminals"][stop - 1]),
        "is_truncated": bool(episode["timeouts"][stop - 1]),
    }
    return [{"item": msgspec.msgpack.encode(chunk | {"t_started": start, "t": stop})}]


def write_minari_spaces(directory, arrays, data_format="hdf5"):
    """The observations are a Dict of a Box, a Tuple, an image and a text."""
    from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    states, actions, path = arrays["observations"], arrays["actions"], directory / "spaces-v0"
    goal, rest = (Box(-np.inf, np.inf, (size,), states.dtype) for size in (1, states.shape[1] - 1))
    space = Dict(pixels=Box(0, 255, (32, 32, 3), np.uint8), text=Text(9), goal=goal, rest=Tuple([rest]))
    is_discrete = actions.dtype.kind == "i"
    action_space = Discrete(5, start=-1) if is_discrete else Box(-2, 2, actions.shape[1:], actions.dtype)
    path.mkdir()
    MinariStorage.new(path / "data", space, action_space, data_format=data_format).update_episodes(
        EpisodeBuffer(
            seed=number,
            observations={
                "rest": (episode["states"][:, 1:],),
                "goal": episode["states"][:, :1],
                "pixels": np.random.default_rng(number).integers(
                    255, size=(len(episode["states"]), 32, 32, 3), dtype="u1"
                ),
                "text": ["go"] * len(episode["states"]),
            },
            actions=episode["actions"][:, 0] if is_discrete else episode["actions"],
            rewards=episode["rewards"],
            terminations=episode["terminals"],
            truncations=episode["timeouts"],
            infos={"row": [*episode["row"].tolist(), int(episode["row"][-1]) + 1]},
        )
        for number, episode in enumerate(split_episodes(arrays))
    )
    metadata_path = path / "data" / "metadata.json"
    metadata = json.loads(metadata_path.read_text()) | {"dataset_id": path.name, "minari_version": "0.5.3"}
    metadata_path.write_text(json.dumps(metadata))
    return path


def write_lerobot(directory, arrays, version="v2.1", has_video=False):
    """A video file holds its own name instead of frames. Version 3 has two episodes in each file."""
    path, episodes, is_v3 = directory / "robot", list(split_episodes(arrays)), version == "v3.0"
    stem = (
        "chunk-{chunk_index:03d}/file-{file_index:03d}"
        if is_v3
        else "chunk-{episode_chunk:03d}/episode_{episode_index:06d}"
    )
    templates = {"data_path": f"data/{stem}.parquet", "video_path": f"videos/{{video_key}}/{stem}.mp4"}
    tables, entries = {}, []
    for number, episode in enumerate(episodes):
        steps = np.arange(len(episode["row"]))
        columns = {"observation.state": episode["observations"], "action": episode["actions"], "row": episode["row"]}
        columns |= {"next.reward": episode["rewards"], "next.done": steps == steps[-1]}
        columns |= {"next.truncated": episode["timeouts"], "timestamp": (steps / 10).astype(np.float32)}
        columns |= {"frame_index": steps, "episode_index": np.full_like(steps, number), "index": episode["row"]}
        indices = {"chunk_index": 0, "file_index": number // 2, "episode_chunk": number // 2, "episode_index": number}
        table = pa.table({key: list(values) for key, values in columns.items()})
        tables.setdefault(path / templates["data_path"].format(**indices), []).append(table)
        entry = {"episode_index": number, "tasks": [f"task {number}"], "length": len(steps)}
        entries.append(entry | {"stats": {"action": _compute_statistics(episode["actions"])}})
        if has_video:
            video_path = templates["video_path"].format(video_key="observation.images.top", **indices)
            _write_text(path / video_path, video_path)
    for file_path, parts in tables.items():
        file_path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.concat_tables(parts), file_path)
    features = {key: {"dtype": each.dtype.name, "shape": each.shape[1:] or [1]} for key, each in columns.items()}
    features["observation.state"]["names"] = {"motors": [f"joint{i}" for i in range(arrays["observations"].shape[1])]}
    features |= {"observation.images.top": {"dtype": "video", "shape": [4, 4, 3]}} if has_video else {}
    info = {"codebase_version": version, "fps": 10, "chunks_size": 2, "features": features, **templates}
    info |= {"total_episodes": len(episodes), "total_frames": len(arrays["actions"])}
    _write_text(path / "meta/info.json", json.dumps(info | {"splits": {"train": "0:3", "test": f"3:{len(episodes)}"}}))
    _write_text(path / "README.md", "A licence.")
    if version != "v2.1":
        _write_text(path / "meta/stats.json", json.dumps({"action": _compute_statistics(arrays["actions"])}))
    _write_lerobot_episodes(path / "meta", entries, version)
    return path


def _write_lerobot_episodes(directory, entries, version):
    statistics = [{"episode_index": entry["episode_index"], "stats": entry.pop("stats")} for entry in entries]
    if version != "v3.0":
        _write_text(directory / "episodes.jsonl", "\n".join(map(json.dumps, entries)))
        if version == "v2.1":
            _write_text(directory / "episodes_stats.jsonl", "\n".join(map(json.dumps, statistics)))
        return
    start = 0
    for number, entry in enumerate(entries):
        entry |= {"dataset_from_index": start, "dataset_to_index": (start := start + entry["length"])}
        for prefix in ("data", "videos/observation.images.top"):
            entry |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": number // 2}
        entry["videos/observation.images.top/from_timestamp"] = float(number)
        entry |= {f"stats/action/{name}": value for name, value in statistics[number]["stats"]["action"].items()}
    (directory / "episodes/chunk-000").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(entries), directory / "episodes/chunk-000/file-000.parquet")


def _compute_statistics(values):
    statistics = {
        name: getattr(np, name)(values.astype(float), axis=0).tolist() for name in ("min", "max", "mean", "std")
    }
    return statistics | {"q50": np.median(values, axis=0).tolist(), "count": [len(values)]}


def _write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


_ALL_FIELDS = {"observations", "actions", "rewards", "next_observations", "terminals"}
_NO_NEXT = _ALL_FIELDS - {"next_observations"}
# By label: the format's name, its writer, and the fields that it stores. Those with only a `done` flag give equal
# terminals if exactly the longest episodes, at least three, are timeouts.
EPISODE_WRITERS = {
    "robomimic": ("robomimic", write_robomimic, _ALL_FIELDS),
    "robomimic-raw": ("robomimic", partial(write_robomimic, is_raw=True), {"observations", "actions"}),
    "maniskill": ("maniskill", write_maniskill, _ALL_FIELDS),
    "maniskill-states": ("maniskill", partial(write_maniskill, has_observations=False), _ALL_FIELDS),
    "d3rlpy": ("d3rlpy", write_d3rlpy, _NO_NEXT),
    "d3rlpy-tuple": ("d3rlpy", partial(write_d3rlpy, is_tuple=True), _NO_NEXT),
    "ogbench": ("ogbench", write_ogbench, {"observations", "actions", "next_observations"}),
    "stable-baselines": ("stable-baselines", write_stable_baselines, _NO_NEXT),
    "imitation": ("imitation", write_imitation, _ALL_FIELDS),
    "imitation-npz": ("imitation-npz", write_imitation_npz, _ALL_FIELDS),
    "rllib": ("rllib", write_rllib, _ALL_FIELDS),
    "rllib-packed": ("rllib", partial(write_rllib, is_packed=True), _ALL_FIELDS),
    **{
        f"minari-{storage}": ("minari", partial(write_minari_spaces, data_format=storage), _ALL_FIELDS)
        for storage in ("hdf5", "arrow", "parquet")
    },
    **{
        f"lerobot-{version}": ("lerobot", partial(write_lerobot, version=version), _NO_NEXT)
        for version in ("v2.0", "v2.1", "v3.0")
    },
}


def make_episode_arrays(lengths=(6, 4, 6, 2, 6), seed=0, is_discrete=False):
    """The longest episodes end with a timeout, and the others with a terminal."""
    rng, stops = np.random.default_rng(seed), np.cumsum(lengths)
    states = [rng.normal(size=(length + 1, 3)).astype(np.float32) for length in lengths]
    rows, actions = np.arange(stops[-1]), rng.uniform(-1, 1, (stops[-1], 2)).astype(np.float32)
    is_longest = np.equal(lengths, max(lengths))
    return {
        "observations": np.concatenate([each[:-1] for each in states]),
        "next_observations": np.concatenate([each[1:] for each in states]),
        "actions": rows[:, None] % 3 if is_discrete else actions,
        "rewards": rng.normal(size=stops[-1]).astype(np.float32),
        "terminals": np.isin(rows, stops[~is_longest] - 1),
        "timeouts": np.isin(rows, stops[is_longest] - 1),
    }
