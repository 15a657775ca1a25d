"""What the JAX peers share: importing a checkout's algorithm, and timing its update under `jit`, `scan` and `vmap`.

Both run at XLA's default precision (TF32 products on a recent GPU) with the XLA flags that their files set. The
dataset is on the device once, for all members. The state is donated, and losses that are only logged are dropped.
"""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from benchmarks.peer_protocol import serve_windows

# Imported only for environments, logging and command lines. JAX-CORL's configurations are plain attributes.
STUB_MODULES = {
    **{name: {} for name in ("d4rl", "tyro", "wandb")},
    "gym": {"Env": object},
    "omegaconf": {"OmegaConf": SimpleNamespace(from_cli=dict)},
    "pydantic": {"BaseModel": SimpleNamespace},
}


def import_algorithm(path: Path) -> ModuleType:
    """Call it before any JAX operation: the file sets XLA_FLAGS."""
    for name, attributes in STUB_MODULES.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(attributes)
    spec = importlib.util.spec_from_file_location("peer_algorithm", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def create_columns(request: SimpleNamespace) -> list[np.ndarray]:
    """Observations, actions, rewards, next observations and terminals."""
    rng, row_count = np.random.default_rng(0), request.row_count
    states = rng.standard_normal((row_count + 1, request.observation_size), np.float32)
    actions = rng.uniform(-1, 1, (row_count, request.action_size)).astype(np.float32)
    terminals = (np.arange(row_count) % 1000 == 999).astype(np.float32)
    return [states[:-1], actions, states[1:, 0], states[1:], terminals]


def serve_updates(
    request: SimpleNamespace,
    dataset: Any,
    create_state: Callable[[jax.Array], Any],
    update: Callable[[jax.Array, Any, Any], tuple[jax.Array, Any]],
    steps_per_update: int,
) -> None:
    """`create_state(key)` and `update(key, state, dataset) -> (key, state)` are those of one member."""
    update_count = request.steps_per_call // steps_per_update

    def run_updates(carry: Any, dataset: Any) -> Any:
        return jax.lax.scan(lambda carry, _: (update(*carry, dataset), None), carry, length=update_count)[0]

    # Members differ in their keys but not their initial weights: initializers are slow to compile under `vmap`.
    key = jax.random.PRNGKey(0)
    state = jax.tree.map(np.array, jax.jit(create_state)(key))
    if request.members > 1:
        key = jax.random.split(key, request.members)
        state = jax.tree.map(lambda leaf: np.stack([leaf] * request.members), state)
        run_updates = jax.vmap(run_updates, in_axes=(0, None))
    carry, dataset = jax.device_put(((key, state), dataset), jax.devices()[request.device_index])
    compiled = jax.jit(run_updates, donate_argnums=0).lower(carry, dataset).compile()

    def run_calls(call_count: int) -> None:
        nonlocal carry
        for _ in range(call_count):
            carry = compiled(carry, dataset)
        jax.block_until_ready(carry)

    run_calls(1)
    description = {"parameter_count": _count_parameters(carry[1]) // request.members}
    serve_windows(run_calls, update_count * steps_per_update * request.members, description)


def _count_parameters(state: Any) -> int:
    """Count the parameters of the trained networks, without their targets."""
    trained = [part for name, part in state._asdict().items() if hasattr(part, "params") and "target" not in name]
    return sum(leaf.size for part in trained for leaf in jax.tree.leaves(part.params))
