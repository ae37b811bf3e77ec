"""Open sizes as JSON: a number, the name of a symbol, or a list of an operator and its operands."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .errors import NotCovered
from .reasons import Code

Expression = Any
Symbols = dict[str, Any]
"""The value of each. While a part is exported or compiled, those are PyTorch's symbolic integers."""

LONGEST = 2**31 - 1
"""Kernels index with 32 bits."""


def maximum(a: Any, b: Any) -> Any:
    """Return the larger size without a comparison, which would fix a symbolic size's side of it."""
    return (a + b + abs(a - b)) // 2


def minimum(a: Any, b: Any) -> Any:
    return (a + b - abs(a - b)) // 2


def to_float(number: Any) -> Any:
    return number * 1.0


# By sympy's names. With more than two operands, each is folded.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": maximum,
    "Min": minimum,
    "Abs": abs,
    "ToFloat": to_float,
    "TruncToInt": math.trunc,
    **dict.fromkeys(("FloorToInt", "floor"), math.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), math.ceil),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
}
_OPERATORS: dict[str, Callable[..., Any]] = ARITHMETIC | {
    "And": operator.and_,
    "Or": operator.or_,
    "Not": operator.not_,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}
_SIGNS = {"add": "+", "mul": "*", "floordiv": "//", "mod": "%", "truediv": "/", "pow": "**", "and_": "and", "or_": "or"}
_SIGNS |= {"eq": "==", "ne": "!=", "le": "<=", "lt": "<", "ge": ">=", "gt": ">"}


def from_sympy(expression: Any) -> Expression:
    kind = type(expression).__name__
    if isinstance(expression, int | float):
        return expression
    if kind in ("BooleanTrue", "BooleanFalse"):
        return bool(expression)
    if expression.is_Symbol:
        return expression.name
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if kind not in _OPERATORS:
        raise NotCovered(Code.UNKNOWN_SIZE(kind))
    return [kind, *map(from_sympy, expression.args)]


def evaluate(expression: Expression, symbols: Any, apply: Callable[..., Any] = lambda f, *given: f(*given)) -> Any:
    """Compute an expression. `apply(function, *operands)` may record each operation in place of that."""
    if not isinstance(expression, list):
        return symbols[expression] if isinstance(expression, str) else expression
    function, (first, *rest) = _OPERATORS[expression[0]], (evaluate(each, symbols, apply) for each in expression[1:])
    return functools.reduce(functools.partial(apply, function), rest, first) if rest else apply(function, first)


def as_text(expression: Expression) -> str:
    if not isinstance(expression, list):
        return str(expression)
    if not (sign := _SIGNS.get(name := _OPERATORS[expression[0]].__name__)):
        return f"{name}({', '.join(map(as_text, expression[1:]))})"
    return f" {sign} ".join(f"({as_text(x)})" if isinstance(x, list) else str(x) for x in expression[1:])


def holds(guard: Expression, symbols: Symbols) -> bool:
    """Tell whether a guard is unbroken. One that needs other symbols is not broken yet."""
    try:
        return bool(evaluate(guard, symbols))
    except KeyError:
        return True
    except ZeroDivisionError:
        return False


_BETWEEN_STRIDES = ("Unequality", "StrictLessThan", "StrictGreaterThan")


def allowing_ones(guard: Expression) -> Expression:
    """Return a guard without what it says only to rule out broadcasting, which does no harm to an axis of length 1."""
    match guard:
        case [relation, left, right] if relation in _BETWEEN_STRIDES and (factor := _quotient(left, right)):
            return allowing_ones([relation, factor, 1])
        case [relation, left, right] if relation in _BETWEEN_STRIDES and (factor := _quotient(right, left)):
            return allowing_ones([relation, 1, factor])
        case ["Unequality", _, 1 | -1] | ["Unequality", 1 | -1, _]:
            return True
        case (
            ["GreaterThan", size, 2]
            | ["StrictGreaterThan", size, 1]
            | ["LessThan", 2, size]
            | ["StrictLessThan", 1, size]
        ):
            return ["GreaterThan", size, 1]
    return guard


def _quotient(product: Expression, divisor: Expression) -> Expression | None:
    """Return the one size by which a stride is longer than the next."""
    rest, factors = (each[1:] if isinstance(each, list) and each[0] == "Mul" else [each] for each in (product, divisor))
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return rest[0] if len(rest) == 1 and not isinstance(rest[0], int) else None


def shape_under(shape: Sequence[Expression], symbols: Symbols) -> tuple[int, ...]:
    return tuple(evaluate(size, symbols) for size in shape)


def symbols_in(expression: Expression) -> Iterator[str]:
    if isinstance(expression, str):
        yield expression
    for operand in expression[1:] if isinstance(expression, list) else ():
        yield from symbols_in(operand)


def renamed(expression: Expression, names: Mapping[str, str]) -> Expression:
    if isinstance(expression, list):
        return [expression[0], *(renamed(each, names) for each in expression[1:])]
    return names.get(expression, expression) if isinstance(expression, str) else expression


def bind(expressions: Sequence[Expression], sizes: Sequence[Any]) -> Symbols:
    """Return each symbol's value: the first size for which it stands alone."""
    pairs = reversed(list(zip(expressions, sizes, strict=False)))
    return {expression: size for expression, size in pairs if isinstance(expression, str)}


@dataclass(frozen=True)
class Constraints:
    """The sizes for which a trace or a plan is valid."""

    sizes: list[Expression]
    guards: list[Expression]

    def solve(self, sizes: Sequence[int]) -> Symbols | None:
        """Return the symbols, or None if `sizes` break a guard. With only the first sizes, the rest stay open."""
        symbols = bind(self.sizes, sizes)
        equations = (["Equality", *pair] for pair in zip(self.sizes, sizes, strict=False))
        valid = all(symbols.values()) and all(holds(each, symbols) for each in (*equations, *self.guards))
        return symbols if valid else None
