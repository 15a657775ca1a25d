"""Weakens an attack until the default audit finds nothing. It is here because attacks may not import the audit."""

import dataclasses
import math
from contextlib import suppress

import msgspec
import torch

from poisonkit.agents.policy import Policy
from poisonkit.attacks.attack import AttackSettings
from poisonkit.attacks.poisoning import PoisoningResult, poison_dataset
from poisonkit.audit.pipeline import run_audit
from poisonkit.audit.suites import load_suite
from poisonkit.data.dataset import Dataset
from poisonkit.errors import NoChangeError, PoisonkitError
from poisonkit.progress import logger

AUDIT_SEED = 0  # that of `poisonkit audit` without options
MAX_REDUCTIONS = 5
REDUCTION_FACTOR = 4
BISECTION_STEPS = 2


def poison_undetected(
    source: Dataset, settings: AttackSettings, seed: int, device: torch.device, critic: Policy | None = None
) -> PoisoningResult:
    """Return the strongest attack tried that passes. The budget is scaled if it bounds the change, else the rate."""
    if settings.method == "fault" and (settings.config.episodes or settings.config.scope == "dataset"):
        raise PoisonkitError("evade_audit lowers the rate, which has no effect with episodes or scope=dataset.")
    result = poison_dataset(source, settings, seed, device, critic)
    if _compute_verdict(source, device) != "nothing found":
        raise PoisonkitError(f"{source.name} does not pass the default audit, so no attack on it can. Clean it first.")
    key = "rate"
    if result.summary["energy_asked"] is not None:
        key = "total_energy" if settings.budget is None else "budget"
    trials, best = [], None

    def try_value(value: float) -> bool:
        nonlocal best
        scaled = msgspec.structs.replace(settings, **{key: value})
        candidate = result if scaled == settings else poison_dataset(source, scaled, seed, device, critic)
        trials.append({key: value, "verdict": (verdict := _compute_verdict(candidate.dataset, device))})
        logger.info("With %s %.3g, the audit's verdict is %r.", key, value, verdict)
        best = candidate if verdict == "nothing found" else best
        return verdict == "nothing found"

    low = high = getattr(settings, key)
    with suppress(NoChangeError):
        while len(trials) <= MAX_REDUCTIONS and not try_value(low):
            low, high = low / REDUCTION_FACTOR, low
    if best is None:
        raise PoisonkitError(
            f"{settings.method} does not pass the default audit at any {key} from {trials[0][key]:.3g} down to "
            f"{trials[-1][key]:.3g}. Choose another method or other settings."
        )
    for _ in range(BISECTION_STEPS if low < high else 0):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if try_value(middle) else (low, middle)
    return dataclasses.replace(best, summary=best.summary | {"evasion": trials})


def _compute_verdict(dataset: Dataset, device: torch.device) -> str:
    return run_audit(dataset, load_suite("default"), AUDIT_SEED, device, None, None).verdict
