"""Times the update function of a JAX-CORL checkout (nissymori/JAX-CORL, as of d747dd8), in JAX's environment.

It gets our layer sizes, batch size and sample count, and has two critics, as we do. Its layer normalization is off,
since we have none. Each iteration of the scan unrolls up to 8 updates, its default, but only 1 for CQL, whose update is
long and slow to compile. The remaining differences:

- IQL: its policy is Gaussian, with one more parameter per action dimension. It evaluates V again after V's update, for
  the actor's weights; we reuse the pass of V's loss.
- TD3+BC: none.
- CQL: it has three more scalar parameters. It repeats each state for every sampled action, in the actor and the
  critics, where we run the actor once per state.
- It normalizes states once, ahead of training; we normalize each batch.
"""

import math
from pathlib import Path
from typing import Any

import flax.linen
import jax

from benchmarks.peer_jax import create_columns, import_algorithm, serve_updates
from benchmarks.peer_protocol import read_request

request = read_request()
peer = import_algorithm(Path(request.checkout, "algos", f"{request.algo}.py"))
flax.linen.LayerNorm = lambda: lambda x: x  # its TD3+BC has no setting for this

config = peer.config  # its CQL policy reads this global
config.batch_size, config.hidden_dims = request.settings["batch_size"], tuple(request.settings["hidden"])
config.n_jitted_updates = 1 if request.algo == "cql" else math.gcd(config.n_jitted_updates, request.steps_per_call)
columns = create_columns(request)
if request.algo == "iql":
    columns.append(columns[-1])  # `dones_float`, which no update reads
if request.algo == "cql":
    config.action_dim, config.target_entropy = request.action_size, -request.action_size
    config.cql_n_actions = request.settings["samples"]
dataset = peer.Transition(*columns)


def create_state(key: jax.Array) -> Any:
    create_train_state = getattr(peer, f"create_{request.algo}_train_state")
    return create_train_state(key, dataset.observations[0], dataset.actions[0], config)


def update_state(key: jax.Array, state: Any, dataset: Any) -> tuple[jax.Array, Any]:
    key, update_key = jax.random.split(key)
    return key, getattr(peer, request.algo.upper()).update_n_times(state, dataset, update_key, config)[0]


serve_updates(request, dataset, create_state, update_state, config.n_jitted_updates)
