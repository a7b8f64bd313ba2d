"""The decorators that declare a kernel.

An inference kernel is two functions of one argument record. Its plan runs on one thread and returns
the number of tasks. Its work function does one task, with the running thread's scratch memory. Any
thread may take any task, so no result may depend on which one does.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, cast, get_type_hints

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])

Role = Literal["plan", "work", "main", "worker", "openmp"]
"""An entry point's role decides its C signature, in `build.py`."""

NUMBA_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True}


class EntryPoint(NamedTuple):
    """A function that the object code exports, and the type of its argument record."""

    function: Any
    args_type: type
    role: Role


ENTRY_POINTS: dict[str, EntryPoint] = {}
"""This holds every entry point of the modules imported so far, by symbol."""


def kernel_helper(function: Function) -> Function:
    """Make a function callable from kernels."""
    return cast(Function, njit(no_cfunc_wrapper=True, **NUMBA_OPTIONS)(function))


def entry_point(role: Role) -> Callable[[Function], Function]:
    """Export a function as `<the type of its first argument>_<role>`."""

    def register(function: Function) -> Function:
        args_type = next(iter(get_type_hints(function).values()))
        symbol = f"{args_type.__name__}_{role}"
        ENTRY_POINTS[symbol] = EntryPoint(kernel_helper(function), args_type, role)
        return function

    return register


kernel_plan = entry_point("plan")
kernel_work = entry_point("work")
