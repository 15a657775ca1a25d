"""The `meta/` directory of a LeRobot dataset, and the paths that its templates give."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec

from poisonkit.data import limits
from poisonkit.data.formats.episodic.directory import read_json, read_metadata_bytes, resolve_inside
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.errors import PoisonkitError

INFO_FILE = "meta/info.json"
EPISODES_FILE = "meta/episodes.jsonl"  # version 2
EPISODES_DIRECTORY = "meta/episodes"  # version 3
VERSIONS = ("v2.0", "v2.1", "v3.0")
# `str.format` would also follow attributes and accept any width.
_TEMPLATE = re.compile(r"([^{}]|\{(video_key|(episode_chunk|episode_index|chunk_index|file_index)(:0?[0-9]?d)?)\})+")


class Feature(msgspec.Struct):
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = (1,)
    names: Any = None

    def list_names(self) -> list[str]:
        """`names` may be a list, a list in a list, `{"motors": [...]}` or `{NAME: INDEX}`."""
        names = self.names
        if isinstance(names, dict):
            is_indexed = all(isinstance(index, int) for index in names.values())
            names = sorted(names, key=names.__getitem__) if is_indexed else list(names.values())
        groups = names if isinstance(names, list) else []
        return [str(name) for group in groups for name in (group if isinstance(group, list) else [group])]


class Info(msgspec.Struct):
    """The validated part of `info.json`."""

    fps: Annotated[float, msgspec.Meta(gt=0)]
    data_path: str
    features: dict[str, Feature]
    total_episodes: int
    chunks_size: Annotated[int, msgspec.Meta(ge=1)] = 1000
    video_path: str | None = None


class Metadata:
    def __init__(self, directory: Path) -> None:
        self.directory, self.name = directory, directory.resolve().name
        path = resolve_inside(directory, INFO_FILE)
        self.document = read_json(path)
        with translate_read_errors(path):
            version = self.document.get("codebase_version")
        if version not in VERSIONS:
            raise PoisonkitError(
                f"{path} has the codebase_version {version!r:.40}; expected {', '.join(VERSIONS)}. "
                "Convert the dataset with LeRobot's scripts."
            )
        with translate_read_errors(path):
            self.info = msgspec.convert(self.document, Info, strict=False)
        limits.require_at_most(self.info.total_episodes, limits.MAX_EPISODES, "episodes", self.name)
        self.is_version_3 = version == "v3.0"
        self.video_keys = [key for key, feature in self.info.features.items() if feature.dtype == "video"]

    @cached_property
    def episodes(self) -> list[dict[str, Any]]:
        """The entry of each episode, without statistics, in the order of `episode_index`."""
        path = self.directory / (EPISODES_DIRECTORY if self.is_version_3 else EPISODES_FILE)
        with translate_read_errors(path):
            if self.is_version_3:
                entries = self.read_episode_table(with_statistics=False).to_pylist()
            else:
                entries = sorted(self.read_lines(EPISODES_FILE), key=lambda entry: entry["episode_index"])
            pairs = [(entry["episode_index"], entry["length"]) for entry in entries]
            indices = {index for index, _ in msgspec.convert(pairs, list[tuple[int, int]])}
        if not len(entries) == len(indices) == self.info.total_episodes:
            raise PoisonkitError(
                f"{path} has {len(entries):,} entries for {len(indices):,} episodes, but total_episodes in {INFO_FILE} "
                f"is {self.info.total_episodes:,}. Download the dataset again, or correct its metadata."
            )
        return entries

    def read_episode_table(self, *, with_statistics: bool) -> Any:
        from poisonkit.data.arrow import read_parquet
        from poisonkit.data.formats.episodic.arrow import concatenate_tables, read_schema

        found = sorted((self.directory / EPISODES_DIRECTORY).glob("*/*.parquet"))
        if not found:
            raise PoisonkitError(
                f"{self.directory} has no {EPISODES_DIRECTORY}/*/*.parquet. Download it again; a recording must end "
                "with `finalize()`."
            )
        paths = [resolve_inside(self.directory, path.relative_to(self.directory).as_posix()) for path in found]
        keys = [key for key in read_schema(paths[0]).names if with_statistics or not key.startswith("stats/")]
        return concatenate_tables([read_parquet(path, keys) for path in paths], paths).sort_by("episode_index")

    def read_lines(self, relative_path: str) -> list[Any]:
        path = resolve_inside(self.directory, relative_path)
        with translate_read_errors(path):
            return [json.loads(line) for line in read_metadata_bytes(path).splitlines() if line.strip()]

    def format_data_path(self, entry: dict[str, Any]) -> str:
        return self._format_path("data_path", entry, "data")

    def format_video_path(self, entry: dict[str, Any], video_key: str) -> str:
        return self._format_path("video_path", entry, f"videos/{video_key}", video_key=video_key)

    def _format_path(self, template_key: str, entry: dict[str, Any], prefix: str, **values: Any) -> str:
        template, index = getattr(self.info, template_key), entry["episode_index"]
        if self.is_version_3:
            values |= {key: entry.get(f"{prefix}/{key}") for key in ("chunk_index", "file_index")}
        else:
            values |= {"episode_index": index, "episode_chunk": index // self.info.chunks_size}
        try:
            if _TEMPLATE.fullmatch(template):
                return template.format(**values)
        except (KeyError, TypeError, ValueError):
            pass
        raise PoisonkitError(
            f"{self.directory / INFO_FILE} has the {template_key} {template!r:.200}, which gives no path for {values}. "
            "Correct the metadata."
        )
