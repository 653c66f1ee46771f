"""Small expressions from users' files, worked out within limits and without `eval`."""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

MAX_LENGTH = 400
MAX_ITEMS = 10_000
_LIMIT = 2**63


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)  # towards zero, as in bash


_OPERATORS: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda a, b: a - b * _quotient(a, b),
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def evaluate(text: str) -> int | list[int] | None:
    """Evaluate to a whole number or a list of them. Anything else, or anything huge, gives None.

    >>> evaluate("(2 + 6) * 2**4 / 3"), evaluate("[0]*1 + [1]*2"), evaluate("9**9**9")
    (42, [0, 1, 1], None)
    """
    if len(text) > MAX_LENGTH or not re.fullmatch(r"[-+*/%<>=!()\[\],\d\s]+", text, re.ASCII):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(" ".join(text.split()), mode="eval")
        value: int | list[int] = _value(tree.body)
    except (SyntaxError, ValueError, TypeError, KeyError, ArithmeticError):
        return None
    except (RecursionError, MemoryError):  # how Python's parser refuses deep nesting
        return None
    return value


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(int(number)):
            return _bounded(number)
        case ast.List(items) | ast.Tuple(items):
            return [int(_value(item)) for item in items]
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return -_value(operand) if isinstance(sign, ast.USub) else +_value(operand)
        case ast.BinOp(left, op, right):
            return _applied(op, _value(left), _value(right))
        case ast.Compare(left, [test], [right]):
            return _applied(test, _value(left), _value(right))
    raise ValueError


def _applied(op: ast.AST, a: Any, b: Any) -> Any:
    if isinstance(op, ast.Pow | ast.LShift) and not 0 <= b < 64:
        raise OverflowError
    if isinstance(op, ast.Mult) and isinstance(a, list) != isinstance(b, list):
        items, times = (a, b) if isinstance(a, list) else (b, a)
        if len(items) * times > MAX_ITEMS:
            raise OverflowError
    return _bounded(_OPERATORS[type(op)](a, b))


def _bounded(value: Any) -> Any:
    if len(value) > MAX_ITEMS if isinstance(value, list) else abs(value) >= _LIMIT:
        raise OverflowError
    return value if isinstance(value, list) else int(value)
