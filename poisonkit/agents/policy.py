"""One trained agent, in the data's own units: what `train` and `pretrain` store."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from poisonkit.agents.agent import Agent, scale_states
from poisonkit.agents.registry import make_agent
from poisonkit.agents.scaling import SCALING_TENSOR_NAMES, has_reward_factor
from poisonkit.engine.counter_rng import CounterRng, create_member_keys
from poisonkit.engine.networks import Network
from poisonkit.engine.tensor_files import read_tensors, write_tensors
from poisonkit.errors import PoisonkitError
from poisonkit.plugin_loader import PluginPaths, load_plugins
from poisonkit.rng import Stream

ACTING_KEYS = create_member_keys(Stream.ACTING, [0])
# By algorithm, the settings that format 1 did not store and whose default differs from the value that it trained with.
FORMAT_1_SETTINGS = {"riql": {"terminal_scale": 1}}


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Call it on one observation or a batch of them to get actions. A discrete action is an integer index from 0.

    Each field is scaled in the dtype of its `scaling` tensors, and only then cast to that of the networks.
    """

    agent: Agent[Any]
    networks: Mapping[str, Network]
    scaling: Mapping[str, Tensor]
    record: Mapping[str, Any]  # how it was trained, and on what

    def __call__(self, observations: ArrayLike) -> np.ndarray:
        states = np.array(observations, np.float64)
        if states.shape[-1:] != (self.agent.observation_size,):
            raise PoisonkitError(f"The policy takes {self.agent.observation_size} values a state, not {states.shape}.")
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            actions = self.compute_actions(torch.from_numpy(states.reshape(-1, states.shape[-1])).to(self.device))
        if self.agent.is_discrete:
            return actions.long().cpu().numpy().reshape(states.shape[:-1])[()]
        return actions.cpu().numpy().reshape(*states.shape[:-1], self.agent.action_size)

    def compute_actions(self, states: Tensor) -> Tensor:
        scaling = self.scaling
        rng = CounterRng(ACTING_KEYS.to(states.device), 0)
        unit = self.agent.select_actions(self.networks, self._scale_states(states), rng).squeeze(0)
        actions = unit * scaling["action_scale"] + scaling["action_centre"]
        return actions.clamp(scaling["action_low"], scaling["action_high"])

    def compute_q(self, states: Tensor, actions: Tensor) -> Tensor:
        """The mean of the critics, for an agent that has them: the return of `reward + reward_offset`, unscaled."""
        self._require_q_function()
        s = self._scale_states(states)
        a = self.agent.encode_actions(actions.to(self.scaling["action_centre"].dtype), self.scaling).to(s.dtype)
        q = self.agent.compute_q_values(self.networks["q"], s, a.unsqueeze(0))
        return self._restore_value_units(q.mean(dim=(0, 1)))

    def compute_value(self, states: Tensor) -> Tensor:
        """V, or Q at the policy's own action for an agent that has no V."""
        self._require_q_function()
        if "v" not in self.networks:
            return self.compute_q(states, self.compute_actions(states))
        return self._restore_value_units(self.networks["v"](self._scale_states(states)).view(-1))

    @property
    def input_dtype(self) -> torch.dtype:
        """A dtype that holds both states and actions at the precision that the policy reads."""
        return torch.promote_types(self.scaling["state_mean"].dtype, self.scaling["action_centre"].dtype)

    @property
    def device(self) -> torch.device:
        return self.scaling["state_mean"].device

    @property
    def content_hash(self) -> str:
        return hashlib.sha256(
            b"".join(part.cpu().numpy().tobytes() for part in self._get_tensors().values())
        ).hexdigest()

    def to(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Policy:
        networks = {
            name: network.with_weights([weight.to(device, dtype) for weight in network.weights])
            for name, network in self.networks.items()
        }
        scaling = {
            name: values.to(device, torch.promote_types(values.dtype, dtype)) for name, values in self.scaling.items()
        }
        return dataclasses.replace(self, networks=networks, scaling=scaling)

    def save(self, path: str | Path) -> None:
        agent = self.agent
        details = {
            "algo": agent.name,
            "settings": agent.config.to_dict(),
            "observation_size": agent.observation_size,
            "action_size": agent.action_size,
            "env": agent.env,
            "record": self.record,
        }
        if agent.is_discrete:
            details["category_count"] = agent.category_count
        write_tensors(Path(path), "policy", self._get_tensors(), details)

    def _require_q_function(self) -> None:
        if not self.agent.has_q_function:
            raise PoisonkitError(f"{self.agent.name} learns no Q(s, a), so it cannot be a critic. Use iql.")

    def _scale_states(self, states: Tensor) -> Tensor:
        scaled = scale_states(states.to(self.scaling["state_mean"].dtype), self.scaling)
        return scaled.to(self.networks[self.agent.acting_networks[0]].weights[0].dtype).unsqueeze(0)

    def _restore_value_units(self, values: Tensor) -> Tensor:
        return values / (self.agent.config.reward_scale * self.scaling.get("reward_factor", 1))

    def _get_tensors(self) -> dict[str, Tensor]:
        tensors = dict(self.scaling)
        for name, network in self.networks.items():
            tensors |= {f"{name}.{index}": weight for index, weight in enumerate(network.weights)}
        return tensors


def load_policy(path: str | Path, *, plugins: PluginPaths = ()) -> Policy:
    """Read a policy or a critic from its file or its run's directory. `plugins` supplies a plug-in victim."""
    load_plugins(plugins)
    path = Path(path)
    if (path / "runs.csv").is_file() or (path / "results.csv").is_file() or any(path.glob("*/result.json")):
        raise PoisonkitError(f"{path} holds many runs. Give the policy of one: runs.csv or results.csv names them.")
    if path.is_dir():
        if not (path / "policy.safetensors").exists():
            raise PoisonkitError(f"{path} holds no policy: it is not a run's directory, or the run diverged.")
        path /= "policy.safetensors"
    tensors, details = read_tensors(path, "policy")

    def read_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        values = tensors[name]
        is_valid = values > 0 if name == "state_scale" else values.isfinite()  # infinite for a constant column
        if values.shape != shape or not is_valid.all():
            raise PoisonkitError(f"{path} is damaged: {name} is not {shape} valid numbers. Train it again.")
        return (
            values
            if name in (*SCALING_TENSOR_NAMES, "reward_factor") and values.dtype == torch.float64
            else values.float()
        )

    try:
        sizes = details["observation_size"], details["action_size"]
        settings = FORMAT_1_SETTINGS.get(details["algo"], {}) | details["settings"]
        agent = make_agent(details["algo"], settings, sizes[0], sizes[1], details["env"], details.get("category_count"))
        networks = {
            name: Network(
                [read_tensor(f"{name}.{index}", shape) for index, shape in enumerate(spec.shapes)],
                spec.copies,
                spec.activation,
            )
            for name, spec in agent.networks().items()
        }
        scaling = {name: read_tensor(name, (sizes[name.startswith("action")],)) for name in SCALING_TENSOR_NAMES}
        if has_reward_factor(agent):
            scaling["reward_factor"] = read_tensor("reward_factor", ())
        return Policy(agent, networks, scaling, details["record"])
    except KeyError as missing:
        raise PoisonkitError(f"{path} is damaged: it lacks {missing}. Train it again.") from None
