"""The true functions that approximations stand for, in float64."""

from collections.abc import Callable
from functools import cache

from zeroulp.simulator.ptx.jit.control import span
from zeroulp.simulator.ptx.jit.records import Pointer, on_stack
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import F64, LANES, Value, call_c

OF_THE_C_LIBRARY = (
    *("erf", "erfc", "exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan"),
    *("tanh", "sinh", "cosh", "atan", "asin", "acos", "atanh", "asinh", "acosh", "lgamma"),
)


@cache
def in_place(name: str) -> Routine:
    def evaluate(values: Value) -> None:
        room = Pointer(values, F64)
        for lane in span(0, LANES):
            room[lane] = call_c(name, room[lane])

    return Routine(evaluate)


def true_function(name: str) -> Callable[[Value], Value]:
    def function(x: Value) -> Value:
        in_place(name)((room := on_stack(x)).address)
        return room.lanes

    return function
