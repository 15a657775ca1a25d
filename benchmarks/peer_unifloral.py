"""Times the update function of a Unifloral checkout (EmptyJackson/unifloral, as of f2dc127), in JAX's environment.

Its layer sizes are fixed, and equal ours. It gets our batch size and critic count. The remaining differences:

- IQL: its policy is Gaussian, with one more parameter per action dimension. All its learning rates decay.
- TD3+BC: one of its steps is two critic updates and one actor update, so it counts as two of ours. Both critic updates
  use one batch, where we draw two. Its actor loss evaluates both critics and uses the first; ours evaluates one.
- CQL: it samples one action from each of the three distributions, so it is timed only beside our `samples=1`. It has
  2 critics, in place of its default 10. Its code calls the actor five times a step, and ours twice.
- BC: none.
"""

from pathlib import Path
from typing import Any

import jax

from benchmarks.peer_jax import create_columns, import_algorithm, serve_updates
from benchmarks.peer_protocol import read_request

request = read_request()
file_name = "td3_bc.py" if request.algo == "td3bc" else f"{request.algo}.py"
peer = import_algorithm(Path(request.checkout, "algorithms", file_name))
arguments = peer.Args(batch_size=request.settings["batch_size"])
dataset = peer.Transition(*create_columns(request))
observation, action = dataset.obs[0], dataset.action[0]
scaling = dataset.obs.mean(axis=0), dataset.obs.std(axis=0)

# Each network with its example inputs, by its field in the peer's state and in the order of `make_train_step`.
if request.algo == "cql":
    networks = {
        "actor": (peer.TanhGaussianActor(request.action_size), [observation]),
        "vec_q": (peer.VectorQ(request.settings["critics"]), [observation, action]),
        "alpha": (peer.EntropyCoef(), []),
    }
else:
    actor_type = peer.TanhGaussianActor if request.algo == "iql" else peer.DeterministicTanhActor
    networks = {"actor": (actor_type(request.action_size, *scaling), [observation])}
    if request.algo != "bc":
        networks["dual_q"] = peer.DualQNetwork(*scaling), [observation, action]
    if request.algo == "iql":
        networks["value"] = peer.StateValueFunction(*scaling), [observation]


def create_state(key: jax.Array) -> Any:
    keys = dict(zip(networks, jax.random.split(key, len(networks)), strict=True))
    names = [field.removesuffix("_target") for field in peer.AgentTrainState._fields]
    return peer.AgentTrainState(*(peer.create_train_state(arguments, keys[name], *networks[name]) for name in names))


def update_state(key: jax.Array, state: Any, dataset: Any) -> tuple[jax.Array, Any]:
    train_step = peer.make_train_step(arguments, *(network.apply for network, _ in networks.values()), dataset)
    return train_step((key, state), None)[0]


steps_per_update = arguments.num_critic_updates_per_step if request.algo == "td3bc" else 1
serve_updates(request, dataset, create_state, update_state, steps_per_update)
