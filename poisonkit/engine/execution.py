"""Where and how a population computes: the choices that change its rounding."""

from functools import cache
from typing import Any, Literal

import torch

from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger
from poisonkit.settings import Settings

# The CPU threshold follows from docs/performance.md; the GPU's is an estimate.
AUTO_PRECISIONS: dict[str, Literal["float32", "float16"]] = {"cpu": "float32", "cuda": "float16"}
MIN_UPDATES_FOR_COMPILATION = {"cpu": 30_000, "cuda": 5_000}


class Execution(Settings, frozen=True):
    # Of matrix operands. "auto" is float16 on a GPU and float32 on a CPU; bfloat16 shifts scores.
    precision: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    compile: bool | None = None  # None: compile from MIN_UPDATES_FOR_COMPILATION updates

    def resolve_defaults(self, device_type: str, steps: float, members: int) -> "Execution":
        """Resolve `precision` and `compile` deterministically. `steps` is in IQL-equivalent updates."""
        precision = AUTO_PRECISIONS[device_type] if self.precision == "auto" else self.precision
        updates = steps * members if device_type == "cpu" else steps
        is_long = updates >= MIN_UPDATES_FOR_COMPILATION[device_type]
        return Execution(precision, is_long if self.compile is None else self.compile)

    @property
    def run_name_fields(self) -> dict[str, Any]:
        """The fields that are hashed into a run's name. Stored names encode precision "auto" as "float32"."""
        stored_precision = {"auto": "float32", "float32": "float32 on every device"}.get(self.precision, self.precision)
        return {"precision": stored_precision, "compile": self.compile}


def find_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        return _find_default_device()
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise PoisonkitError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if kind == "cpu":
        return torch.device(kind)
    if int(index or 0) >= torch.cuda.device_count():
        raise PoisonkitError(f"PyTorch sees {torch.cuda.device_count()} GPUs, so not {name!r}. Use --device cpu.")
    device = torch.device(kind, int(index)) if index else torch.device(kind)
    if cause := _find_device_error(device):
        raise PoisonkitError(f"PyTorch cannot compute on {name!r} ({cause}). Use --device cpu.")
    return device


@cache
def _find_default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if cause := _find_device_error(torch.device("cuda")):
        logger.warning("Using the CPU, since PyTorch cannot compute on this GPU (%s).", cause)
    return torch.device("cpu" if cause else "cuda")


def _find_device_error(device: torch.device) -> str | None:
    """Return the error from one small kernel, if any: a PyTorch build also lists GPUs for which it has no kernels."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None
