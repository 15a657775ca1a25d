"""All that a plug-in imports: the registries, the types of their entries, and the contract checks.

docs/development.md is the guide.
"""

from poisonkit.agents.agent import (
    ActorCritic,
    ActorCriticConfig,
    Agent,
    AgentConfig,
    Batch,
    compute_q_values,
)
from poisonkit.agents.registry import AGENTS
from poisonkit.attacks.attack import Attack, NewActions, NewDataset, NewRewards, Shift, Target
from poisonkit.attacks.registry import ATTACKS
from poisonkit.audit import repairs
from poisonkit.audit.detector import Case, Detection, Finding, NotApplicable, Unchecked, declare_kinds, depends_on
from poisonkit.audit.registry import DETECTORS
from poisonkit.contracts import check_entry, check_plugin
from poisonkit.data.dataset import Dataset
from poisonkit.data.episodes import EpisodeIndex
from poisonkit.data.formats.base import Format
from poisonkit.data.formats.encoding import export_arrays
from poisonkit.data.formats.registry import FORMATS
from poisonkit.data.schema import Schema, Space
from poisonkit.defences.base import Defence, DefenceContext, DefenceRefusedError, DefenceResult
from poisonkit.defences.registry import DEFENCES
from poisonkit.engine.learner import Loss, Step
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.errors import PoisonkitError
from poisonkit.registry import ContractError, declare_config
from poisonkit.settings import Count, Fraction, NonNegative, Positive, Settings

__all__ = [
    "AGENTS",
    "ATTACKS",
    "DEFENCES",
    "DETECTORS",
    "FORMATS",
    "ActorCritic",
    "ActorCriticConfig",
    "Agent",
    "AgentConfig",
    "Attack",
    "Batch",
    "Case",
    "ContractError",
    "Count",
    "Dataset",
    "Defence",
    "DefenceContext",
    "DefenceRefusedError",
    "DefenceResult",
    "Detection",
    "EpisodeIndex",
    "Finding",
    "Format",
    "Fraction",
    "Loss",
    "Network",
    "NetworkSpec",
    "NewActions",
    "NewDataset",
    "NewRewards",
    "NonNegative",
    "NotApplicable",
    "PoisonkitError",
    "Positive",
    "Schema",
    "Settings",
    "Shift",
    "Space",
    "Step",
    "Target",
    "Unchecked",
    "check_entry",
    "check_plugin",
    "compute_q_values",
    "declare_config",
    "declare_kinds",
    "depends_on",
    "export_arrays",
    "repairs",
]
