"""How the replay's functions are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir  # type: ignore[import-untyped]
from numba.extending import intrinsic

F = TypeVar("F", bound=Callable[..., Any])

# Nothing is allocated, so numba need not count references to each array of the state at each call.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def inlined(function: F) -> F:
    """Compiles a function into its compiled callers. Python cannot call the result."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **OPTIONS)(function))


def _prefetch(_: object, record: Any) -> tuple[Any, Callable[..., None]]:
    """Starts to bring a record into the processor's cache, for an event that will soon read it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        options = [ir.IntType(32)(n) for n in (0, 3, 1)]  # to read, to keep, and as data
        given = [builder.bitcast(arguments[0], ir.IntType(8).as_pointer()), *options]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in given])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch", kind.args[:1], kind), given)

    return numba.void(record), emit


prefetch = cast(Callable[[Any], None], intrinsic(_prefetch))
