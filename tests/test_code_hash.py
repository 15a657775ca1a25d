import os
import site
import subprocess
import sys
from types import ModuleType

import pytest

from poisonkit import code_hash
from poisonkit.code_hash import hash_code

PLUGIN = """
import functools, logging
import numpy as np, torch
from poisonkit.agents.bc import BC

SCALE, NAMES, WEIGHTS, LOG = 1.5, {"a", "b", "c"}, np.full(3000, 2.5), logging.getLogger("mine")
LAYER = torch.nn.Linear(1, 1).requires_grad_(False)
LAYER.weight[:], LAYER.bias[:] = 8.5, 0

@functools.cache
def helper(depth=3.5):
    return helper(depth - 1) * SCALE if depth in {"x", "y"} else LAYER(WEIGHTS) + len(NAMES)

class Base(BC):
    @property
    def offset(self):
        return 4.5

def make(factor):
    @torch.no_grad()
    def propose(target, extra):
        LOG.info("called")  # a comment
        return [np.sin(factor) * helper() + Derived().offset + utilities.get_step() for _ in target]
    return functools.partial(propose, extra=5.5)

Derived = type("Derived", (Base,), {"size": 9.5})
plugin = make(6.5)
"""
UTILITIES = "def get_step():\n    return 7.5"


def hash_plugin(old="", new=""):
    utilities = ModuleType("utilities")
    exec(UTILITIES.replace(old, new), vars(utilities))
    scope = {"__name__": "__main__", "utilities": utilities}
    exec(PLUGIN.replace(old, new), scope)
    return hash_code(scope["plugin"])


@pytest.mark.parametrize("old", [f"{digit}.5" for digit in range(1, 10)])
def test_hash_follows_every_reachable_value(old):
    assert hash_plugin(old, "0.25") != hash_plugin()


def test_hash_follows_operations_and_ignores_comments():
    assert hash_plugin("np.sin", "np.cos") != hash_plugin() == hash_plugin("# a comment", "\n\n")


def test_installed_plugin_is_hashed_by_its_source(tmp_path, monkeypatch):
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)])
    module = ModuleType("installed")
    module.__file__ = str(tmp_path / "__init__.py")
    monkeypatch.setitem(sys.modules, "installed", module)
    exec("def plugin(): pass", vars(module))
    digests = set()
    for source in ("STEP = 1", "STEP = 2"):
        (tmp_path / "constants.py").write_text(source)
        code_hash._hash_installed_source.cache_clear()  # as in a new process
        digests.add(hash_code(module.plugin))
    assert len(digests) == 2


def test_hash_is_equal_in_another_process():
    script = f"import runpy; print(runpy.run_path({__file__!r})['hash_plugin']())"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == hash_plugin()
