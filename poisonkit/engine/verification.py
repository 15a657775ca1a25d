"""Compares a backend's first updates with the reference backend's, so that an untried GPU gives no wrong result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from poisonkit.engine.networks import REFERENCE_BACKEND
from poisonkit.engine.updater import Gradients, StepRunner, Updater
from poisonkit.progress import logger

# Rounded operands switch a few ReLUs, which changes a gradient by a few percent. A fault changes it by far more.
MAX_GRADIENT_ERROR = 0.2
MAX_OPTIMIZER_ERROR = 0.01  # relative to the change that one step makes
FLOAT32_ROUNDING = 2**-23


class BackendMismatchError(Exception):
    pass


@contextmanager
def report_fallback() -> Iterator[None]:
    """Log and suppress a mismatch or an error. An error unrelated to the backend recurs in the caller's fallback."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = type(error).__name__, str(error).strip().partition("\n")[0]
        logger.warning("Computing in float32 with PyTorch, since the Triton backend failed (%s: %s).", *cause)


def verify_updates(
    updater: Updater, gradient_functions: Sequence[Callable[[], Gradients]], run_steps: StepRunner
) -> None:
    """Run one cycle of updates through `run_steps`, and raise BackendMismatchError unless the reference agrees."""
    reference = updater.copy_to_backend(REFERENCE_BACKEND)
    for phase, compute_gradients in enumerate(gradient_functions):
        before = {name: tensor.clone() for name, tensor in updater.get_tensors().items()}
        reference.load_tensors(before)
        actual = compute_gradients()
        with REFERENCE_BACKEND.select_matmul_library():
            expected = reference.compute_gradients(phase)
        for name, gradients in expected[1].items():
            check_gradients(f"network {name!r}", actual[1][name], gradients, len(updater.rng_keys))
        # Both optimizers get the same gradients, so they must agree closely.
        reference.run_step(lambda: actual, phase)  # noqa: B023
        run_steps(phase, phase + 1)
        _compare_states(updater, reference.get_tensors(), before)


def check_gradients(name: str, actual: Sequence[Tensor], expected: Sequence[Tensor], member_count: int) -> None:
    error = compute_gradient_error(actual, expected, member_count)
    if not error <= MAX_GRADIENT_ERROR:
        raise BackendMismatchError(f"the gradient of {name} has a relative error of {error:.2g}")


def compute_gradient_error(actual: Sequence[Tensor], expected: Sequence[Tensor], member_count: int) -> float:
    """The largest relative error of one member's tensor. NaN if only the reference has a finite member."""

    def compute_norms(tensors: Sequence[Tensor]) -> Tensor:
        flat = (tensor.reshape(member_count, -1) for tensor in tensors)
        return torch.stack([torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64) for rows in flat])

    errors, norms = compute_norms([x - y for x, y in zip(actual, expected, strict=True)]), compute_norms(expected)
    # A tensor's terms can cancel, so its norm counts as at least a tenth of the network's.
    relative = (errors / torch.maximum(norms, norms.norm(dim=0) / 10).clamp(min=1e-30)).amax(dim=0)
    # A member that overflows is reported as diverged, and must not change how the others are trained.
    finite = relative[relative.isfinite()]
    if len(finite):
        return float(finite.max())
    return float("nan") if norms.isfinite().all(dim=0).any() else 0.0


def _compare_states(updater: Updater, expected: dict[str, Tensor], before: dict[str, Tensor]) -> None:
    for name, tensor in updater.get_tensors().items():
        actual, after, start = (x.double().nan_to_num(0, 0, 0) for x in (tensor, expected[name], before[name]))
        tolerance = MAX_OPTIMIZER_ERROR * (after - start).norm() + FLOAT32_ROUNDING * after.norm() + 1e-30
        if (actual - after).norm() > tolerance:
            raise BackendMismatchError(f"tensor {name!r} differs after an optimizer step")
    for name, state in updater.states.items():
        for operand, values in updater.compute_operand_values(state):
            if not torch.equal(operand.nan_to_num(), values.nan_to_num()):
                raise BackendMismatchError(f"the operands of network {name!r} differ from its weights")
