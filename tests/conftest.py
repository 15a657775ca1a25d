import os
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it at import


@pytest.fixture(scope="session", autouse=True)
def _isolate_home_and_network(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Uses environment variables, so that it also applies to subprocesses."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("POISONKIT_CACHE", "D4RL_DATASET_DIR", "MINARI_DATASETS_PATH"):
            patch.setenv(variable, str(tmp_path_factory.mktemp(variable.lower())))
        # Schemes that no client knows: a download fails before any connection is made.
        patch.setenv("POISONKIT_D4RL_URL", "offline://tests")
        patch.setenv("MINARI_REMOTE", "offline://tests")
        yield


@pytest.fixture
def empty_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """A cache directory for this test alone, instead of the shared one."""
    from poisonkit.data.sources.cache import get_cache_root

    monkeypatch.setenv("POISONKIT_CACHE", str(tmp_path / "cache"))
    return get_cache_root()
