"""How a kernel is declared.

A kernel is two functions. Its plan runs on one thread and returns a number of tasks; its work
does one task. Any thread may take any task, so no result may depend on which does.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast, get_type_hints

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])

NUMBA_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True}

ENTRY_POINTS: dict[str, tuple[type, Any]] = {}
"""By symbol: the tuple of arguments, and the function that takes it."""


def kernel_helper(function: Function) -> Function:
    """A function that kernels can call."""
    return cast(Function, njit(no_cfunc_wrapper=True, **NUMBA_OPTIONS)(function))


def entry_point(role: str) -> Callable[[Function], Function]:
    """Export a function as `<the type of its first argument>_<role>`."""

    def register(function: Function) -> Function:
        arguments = next(iter(get_type_hints(function).values()))
        ENTRY_POINTS[f"{arguments.__name__}_{role}"] = arguments, kernel_helper(function)
        return function

    return register


kernel_plan = entry_point("plan")
kernel_work = entry_point("work")
