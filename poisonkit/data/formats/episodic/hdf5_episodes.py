"""Finds the episodes of an HDF5 file by the names of its objects, and reads their arrays."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from poisonkit.data import limits
from poisonkit.data.formats.episodic.store import COPY_RECORD_KEYS, EpisodeStore, find_keys
from poisonkit.data.formats.hdf5_access import read_array, read_headers, require_written
from poisonkit.data.layout import Column
from poisonkit.errors import PoisonkitError

MAX_OBJECTS = 20_000_000
_VECTOR_PREFIXES = ("obs", "next_obs", "actions")  # other arrays may be validly unwritten, if all their values are 0


class Hdf5Episodes:
    """`pattern` matches the names of an episode's objects. Its group `number` orders the episodes, and its groups
    `key` and (optionally) `part` together are the name within the episode.
    """

    def __init__(self, file: h5py.File, path: Path, pattern: re.Pattern[str], name: str) -> None:
        self.file, self.path, self.pattern, self.name = file, path, pattern, name
        self.headers = read_headers(file, path, MAX_OBJECTS)
        names: dict[int, dict[str, str]] = defaultdict(dict)
        self.shared_names = []  # of objects outside the episodes
        for object_name in self.headers:
            if match := pattern.fullmatch(object_name):
                key = (match["key"] or "") + (match.groupdict().get("part") or "")
                if names[int(match["number"])].setdefault(key, object_name) != object_name:
                    raise PoisonkitError(f"{name} has two episodes with the number {int(match['number'])}.")
            else:
                self.shared_names.append(object_name)
        self.numbers = sorted(names)
        self.names = [names[number] for number in self.numbers]  # for each episode, by key
        self.keys = list(dict.fromkeys(key for each in self.names for key in each if self.headers[each[key]]))
        limits.require_at_most(len(self.keys), limits.MAX_KEYS, "keys", name)

    def get_header(self, episode: int, key: str) -> Column | None:
        return self.headers.get(self.names[episode].get(key, ""))

    def rename_object(self, object_name: str, number: int) -> str:
        """Return the name that an episode's object has once that episode has `number`."""
        match = self.pattern.fullmatch(object_name)
        assert match is not None
        digits = match["number"]
        text = str(number).zfill(len(digits) if digits.startswith("0") else 0)
        return object_name[: match.start("number")] + text + object_name[match.end("number") :]

    def create_store(self, default_keys: dict[str, list[str]], **options: Any) -> EpisodeStore:
        """The rows of an episode's actions are its steps."""
        length_key = next(iter(find_keys(self.keys, "actions")), "actions")
        lengths = np.zeros(len(self.numbers), np.int64)
        for episode, number in enumerate(self.numbers):
            if (header := self.get_header(episode, length_key)) is None or not header.shape:
                raise PoisonkitError(f"Episode {number} of {self.name} has no {length_key}. Export or copy it again.")
            lengths[episode] = header.shape[0]
        described = {key: self._describe_key(key, lengths.tolist()) for key in self.keys}
        options.setdefault("records", {key: self.file.attrs[key] for key in COPY_RECORD_KEYS if key in self.file.attrs})
        if self.numbers != list(range(len(self.numbers))):
            note = f"Episodes are counted from 0 in numerical order; episode 0 has the number {self.numbers[0]} there."
            options["notes"] = (*options.get("notes", ()), note)
        return EpisodeStore(
            self.name,
            lengths,
            {key: column for key, column in described.items() if isinstance(column, Column)},
            self._read_arrays,
            default_keys,
            key_errors={key: error for key, error in described.items() if isinstance(error, str)},
            **options,
        )

    def _describe_key(self, key: str, lengths: list[int]) -> Column | str:
        """Return the header of the concatenated array, or else why there is none."""
        headers = [self.get_header(episode, key) for episode in range(len(lengths))]
        first = headers[0]
        for number, length, header in zip(self.numbers, lengths, headers, strict=True):
            label = f"Episode {number} of {self.name}"
            if header is None or first is None:
                return f"{label} has no {key}, which other episodes have. Export it again."
            if header.shape[1:] != first.shape[1:] or len(header.shape) != len(first.shape):
                return f"{label} has shape {header.shape} for {key}, and the first has {first.shape}. Export it again."
            extra_rows = min(max(first.shape[0] - lengths[0], 0), 1) if first.shape else 0
            if header.shape and header.shape[0] != length + extra_rows:
                expected = length + extra_rows
                return f"{label} has {header.shape[0]} {key} for {length} steps; expected {expected}. Export it again."
        assert first is not None
        row_count = sum(header.shape[0] if header.shape else 1 for header in headers if header)
        return Column(key, first.dtype, (row_count, *first.shape[1:]))

    def _read_arrays(self, keys: Sequence[str]) -> dict[str, np.ndarray]:
        headers = [self.headers[names[key]] for names in self.names for key in keys]
        limits.require_plausible_size(limits.count_bytes(filter(None, headers)), self.path.stat().st_size, self.name)
        arrays = {}
        for key in keys:
            parts = []
            for names in self.names:
                array = h5py.Dataset(h5py.h5d.open(self.file.id, names[key].encode()), readonly=True)
                if key.startswith(_VECTOR_PREFIXES):
                    require_written(array, self.path)
                parts.append(np.atleast_1d(read_array(array, self.path)))
            arrays[key] = np.concatenate(parts)
        return arrays
