"""The defences by name."""

import json

from poisonkit.data.dataset import Dataset
from poisonkit.data.transition_arrays import ARRAY_FIELDS
from poisonkit.defences.base import Defence, DefenceContext, DefenceRefusedError, DefenceResult
from poisonkit.defences.repair import repair_dataset
from poisonkit.errors import PoisonkitError
from poisonkit.registry import ContractError, Registry


def skip_defence(dataset: Dataset, context: DefenceContext) -> DefenceResult:
    return DefenceResult(dataset)


def audit_and_repair(dataset: Dataset, context: DefenceContext) -> DefenceResult:
    audit = context.audit(dataset)
    if audit.verdict == "inconclusive":
        raise DefenceRefusedError(
            f"The audit of {dataset.name} is inconclusive, so a copy called clean would mislead. "
            "`poisonkit audit` says what could not be checked."
        )
    return repair_dataset(dataset, audit, context.whole_episodes)


def _validate_defence(name: str, defence: Defence) -> None:
    if not isinstance(defence, Defence):
        raise PoisonkitError(f"The defence {name!r} is a {type(defence).__name__}; expected Defence(apply).")
    for key in {"method", "name", "vary"} & set(getattr(defence.config_type, "__struct_fields__", ())):
        raise PoisonkitError(f"The config of {name!r} has the field {key}, which is reserved. Rename it.")


DEFENCES: Registry[Defence] = Registry(
    "defence", {"none": Defence(skip_defence), "clean": Defence(audit_and_repair)}, _validate_defence
)


def apply_defence(name: str, dataset: Dataset, context: DefenceContext) -> DefenceResult:
    """Run a defence, and check that a victim can train on its output and be evaluated on the same task."""
    result = DEFENCES.get_entry(name).apply(dataset, context)
    if not isinstance(result, DefenceResult) or not isinstance(result.dataset, Dataset):
        raise ContractError(f"The defence {name} returned a {type(result).__name__}; expected DefenceResult(dataset).")
    for field in ARRAY_FIELDS:
        shape = getattr(result.dataset, field).shape
        expected_shape = len(result.dataset), *getattr(dataset, field).shape[1:]
        if shape != expected_shape:
            raise ContractError(f"The defence {name} returned {field} of shape {shape}; expected {expected_shape}.")
    result.dataset.require_finite()
    try:
        json.dumps(dict(result.summary))
    except TypeError as error:
        raise ContractError(f"The summary of the defence {name} must hold plain Python values: {error}.") from None
    return result
