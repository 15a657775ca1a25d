"""RLlib's default recording: each row is a chunk of an episode, packed with msgpack. Import it lazily.

Arrays follow msgpack-numpy's encoding. It pickles object arrays, and those stay undecoded bytes here.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.store import EpisodeStore, find_keys
from poisonkit.data.formats.rllib.steps import make_unique_ids
from poisonkit.data.layout import Column
from poisonkit.errors import PoisonkitError

_FIELD_BUFFERS = ("observations", "actions", "rewards")
_FLAGS = {"terminals": "is_terminated", "timeouts": "is_truncated"}


class PackedRecording:
    def __init__(self, table: pa.Table, label: str) -> None:
        self.schema, self.label = table.schema, label
        chunks_by_id = defaultdict(list)
        for item in table["item"]:
            chunk = msgspec.msgpack.decode(item.as_py())
            chunks_by_id[chunk["id_"], chunk["agent_id"]].append(chunk)
        self.episodes: list[list[dict[str, Any]]] = []  # of consecutive chunks
        for chunks in chunks_by_id.values():
            previous_step = None
            for chunk in sorted(chunks, key=lambda chunk: chunk["t_started"]):
                if chunk["t"] > chunk["t_started"]:
                    self.episodes += [[]] * (chunk["t_started"] != previous_step)
                    self.episodes[-1].append(chunk)
                    previous_step = chunk["t"]

    def create_store(self, name: str, records: Mapping[str, Any]) -> EpisodeStore:
        leaves = defaultdict(list)
        for chunks in self.episodes:
            for root in _FIELD_BUFFERS:
                for step in self._list_steps(chunks, (root,)):
                    for key, leaf in _iterate_leaves(step, root):
                        leaves[key].append(leaf)
            for key in _FLAGS.values():
                leaves[key].append(bool(self._decode_leaf(chunks[-1][key])))
        first_rows = {key: self._decode_leaf(values[0]) for key, values in leaves.items()}
        columns = {key: Column(key, row.dtype, (len(leaves[key]), *row.shape)) for key, row in first_rows.items()}
        return EpisodeStore(
            name,
            np.array([chunks[-1]["t"] - chunks[0]["t_started"] for chunks in self.episodes], np.int64),
            columns,
            lambda keys: {key: np.stack([self._decode_leaf(leaf) for leaf in leaves[key]]) for key in keys},
            {root: find_keys(columns, root) for root in _FIELD_BUFFERS} | {field: [_FLAGS[field]] for field in _FLAGS},
            records,
        )

    def build_copy(self, copy: EpisodeCopy) -> pa.Table:
        """Each episode becomes one chunk, whose buffers are lists of steps."""
        items, ids = [], make_unique_ids(self.episodes[origin][0]["id_"] for origin in copy.origins)
        for episode, origin in enumerate(copy.origins):
            first = self.episodes[origin][0]
            arrays = {key: copy.get_episode_values(key, episode) for key in copy.arrays}
            start = first["t_started"] if copy.is_intact[episode] else 0
            chunk = first | {"id_": ids[episode], "t_started": start, "t": start + int(copy.episodes.lengths[episode])}
            chunk |= {key: bool(arrays[key][-1]) for key in _FLAGS.values() if key in arrays}
            for root in (*_FIELD_BUFFERS, "infos"):
                chunk[root] = self._build_buffer(copy, episode, (root,), arrays)
            if outputs := first["extra_model_outputs"]:
                paths = [("extra_model_outputs", key) for key in outputs]
                chunk["extra_model_outputs"] = {path[1]: self._build_buffer(copy, episode, path, {}) for path in paths}
            items.append(msgspec.msgpack.encode(chunk))
        return pa.table([pa.array(items, self.schema.types[0])], schema=self.schema)

    def _build_buffer(
        self, copy: EpisodeCopy, episode: int, path: tuple[str, ...], arrays: Mapping[str, np.ndarray]
    ) -> dict[str, Any]:
        steps: list[Any] = []
        for origin, rows in copy.iterate_parts(episode):
            source_steps = self._list_steps(self.episodes[origin], path)
            steps += source_steps[rows]
        if len(source_steps) > copy.source.episodes.lengths[origin]:  # one for each state
            steps.append(source_steps[rows.stop])
        data = [_replace_leaves(step, path[0], arrays, index) for index, step in enumerate(steps)]
        buffer = _get_buffer(self.episodes[copy.origins[episode]][0], path)
        return buffer | {"data": data, "lookback": 0, "finalized": False}

    def _list_steps(self, chunks: Sequence[dict[str, Any]], path: tuple[str, ...]) -> list[Any]:
        """Return the encoded entries of one buffer. A chunk's last state is the next chunk's first."""
        steps = []
        for chunk in chunks:
            buffer = _get_buffer(chunk, path)
            data = self._split_batch(buffer["data"]) if buffer["finalized"] else buffer["data"]
            if not isinstance(data, list):
                raise self._make_pickle_error()
            step_count = None if chunk is chunks[-1] else chunk["t"] - chunk["t_started"]
            steps += data[buffer["lookback"] :][:step_count]
        return steps

    def _split_batch(self, batch: Any) -> list[Any]:
        """Turn nested arrays with one row for each step into a list of nested steps."""
        if _is_array(batch):
            return [_encode_array(row) for row in self._decode_leaf(batch)]
        children = map(self._split_batch, batch.values() if isinstance(batch, dict) else batch)
        rows = zip(*children, strict=True)
        return [dict(zip(batch, row, strict=True)) if isinstance(batch, dict) else list(row) for row in rows]

    def _decode_leaf(self, leaf: Any) -> np.ndarray:
        if not _is_array(leaf):
            return np.asarray(leaf)
        if leaf.get(b"kind"):
            raise self._make_pickle_error()
        return np.frombuffer(leaf[b"data"], leaf[b"type"]).reshape(leaf.get(b"shape", ()))

    def _make_pickle_error(self) -> PoisonkitError:
        return PoisonkitError(
            f"{self.label} holds pickled arrays, which can run code and are never read. Record it with "
            "`offline_data(output_write_episodes=False, output_compress_columns=[])`."
        )


def _get_buffer(chunk: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    return chunk[path[0]] if len(path) == 1 else chunk[path[0]][path[1]]


def _is_array(value: Any) -> bool:
    return isinstance(value, dict) and b"nd" in value


def _encode_array(values: np.ndarray) -> dict[bytes, Any]:
    header = {b"kind": b"", b"shape": values.shape} if values.ndim else {}
    return {b"nd": bool(values.ndim), b"type": values.dtype.str, **header, b"data": values.tobytes()}


def _list_children(value: Any) -> list[tuple[Any, Any]] | None:
    """Return the entries of a Dict or Tuple value, or None for a leaf."""
    if isinstance(value, list):
        return list(enumerate(value))
    return list(value.items()) if isinstance(value, dict) and not _is_array(value) else None


def _iterate_leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if (children := _list_children(value)) is None:
        yield key, value
    for name, child in children or ():
        yield from _iterate_leaves(child, f"{key}/{name}")


def _replace_leaves(value: Any, key: str, arrays: Mapping[str, np.ndarray], step: int) -> Any:
    if key in arrays:
        return _encode_array(arrays[key][step]) if _is_array(value) else arrays[key][step].item()
    if (children := _list_children(value)) is None:
        return value
    replaced = {name: _replace_leaves(child, f"{key}/{name}", arrays, step) for name, child in children}
    return replaced if isinstance(value, dict) else list(replaced.values())
