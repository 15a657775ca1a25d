"""Declarations of what the fit stage computes before a detector runs.

A step is a function of a `Case`. A fit step runs once per audit, on the audited data. A search step runs again on each
copy with injected perturbations, where it uses the models of the audited data.
"""

from collections.abc import Callable
from typing import Any, TypeVar

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
Step = Callable[..., Any]


def depends_on(*steps: Step) -> Callable[[FunctionT], FunctionT]:
    """Decorator for a detector or a step: the fit stage runs `steps` before it, and shares their results."""

    def set_dependencies(function: Any) -> Any:
        function.dependencies = steps
        return function

    return set_dependencies


def declare_search(*steps: Step) -> Callable[[FunctionT], FunctionT]:
    """Like `depends_on`, and makes the function a search step."""

    def set_search(function: Any) -> Any:
        function.is_search = True
        return depends_on(*steps)(function)

    return set_search


def get_dependencies(function: object) -> tuple[Step, ...]:
    return getattr(function, "dependencies", ())
