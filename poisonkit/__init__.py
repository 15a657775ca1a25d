"""Poison, audit, repair and stress-test offline reinforcement-learning datasets."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from poisonkit.agents.policy import Policy as Policy
    from poisonkit.agents.policy import load_policy as load_policy
    from poisonkit.api.audit import audit as audit
    from poisonkit.api.clean import clean as clean
    from poisonkit.api.convert import convert as convert
    from poisonkit.api.generate import generate as generate
    from poisonkit.api.inspect import inspect as inspect
    from poisonkit.api.pretrain import pretrain as pretrain
    from poisonkit.api.restore import restore as restore
    from poisonkit.api.save import save as save
    from poisonkit.api.study import study as study
    from poisonkit.api.surface import surface as surface
    from poisonkit.api.train import train as train
    from poisonkit.data.dataset import Dataset as Dataset
    from poisonkit.data.sources.resolve import load as load
    from poisonkit.errors import PoisonkitError as PoisonkitError

__version__ = "0.2.0.dev0"

# Imported on first use, so that `poisonkit --help` does not wait for torch.
_MODULES_BY_NAME = {
    "Dataset": "data.dataset",
    "PoisonkitError": "errors",
    "Policy": "agents.policy",
    "audit": "api.audit",
    "clean": "api.clean",
    "convert": "api.convert",
    "generate": "api.generate",
    "inspect": "api.inspect",
    "load": "data.sources.resolve",
    "load_policy": "agents.policy",
    "pretrain": "api.pretrain",
    "restore": "api.restore",
    "save": "api.save",
    "study": "api.study",
    "surface": "api.surface",
    "train": "api.train",
}
__all__ = list(_MODULES_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        # `audit` and `study` are subpackages too, and importing one would bind it over the function of that name.
        if not (name in _MODULES_BY_NAME and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
