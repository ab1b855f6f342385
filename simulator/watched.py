"""The instructions as users' models call them, so that a diagnosis can see each call and answer it."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields
from typing import Any, Literal, NamedTuple, ParamSpec

from zeroulp.simulator import formats
from zeroulp.simulator.arithmetic import float32
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.matmul import chain as chains
from zeroulp.simulator.oracles import Oracle

_P = ParamSpec("_P")
Op = Literal["add", "mul", "fma", "sfu", "chain", "round_to"]


class Site(NamedTuple):
    """A call in a model's source. Every turn of a loop has the same."""

    op: Op
    file: str
    line: int
    offset: int
    """In the bytecode. It tells the calls of one line apart."""


Watcher = Callable[[Site, Callable[..., Array], tuple[Any, ...], dict[str, Any]], Array]
"""Gets the instruction, with its positional and keyword arguments, and gives the result."""

_WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    token = _WATCHER.set(watcher)
    try:
        yield
    finally:
        _WATCHER.reset(token)


def _watched(op: Op, instruction: Callable[_P, Array]) -> Callable[_P, Array]:
    @functools.wraps(instruction, assigned=("__name__", "__qualname__", "__doc__"))
    def call(*args: _P.args, **kwargs: _P.kwargs) -> Array:
        if (watcher := _WATCHER.get()) is None:
            return instruction(*args, **kwargs)
        caller = sys._getframe(1)
        site = Site(op, caller.f_code.co_filename, caller.f_lineno, caller.f_lasti)
        with watching(None):  # an instruction is one step, whatever it is made of
            return watcher(site, instruction, args, kwargs)

    return call


add = _watched("add", float32.add)
mul = _watched("mul", float32.mul)
fma = _watched("fma", float32.fma)
chain = _watched("chain", chains.chain)
round_to = _watched("round_to", formats.round_to)


def watched_oracle(form: Oracle) -> Oracle:
    class Watched(Oracle):
        add = staticmethod(_watched("add", form.add))
        mul = staticmethod(_watched("mul", form.mul))

    ops: tuple[Op, ...] = ("fma", "sfu", "round_to")
    watched: dict[str, Any] = {op: _watched(op, getattr(form, op)) for op in ops}
    return Watched(**{field.name: getattr(form, field.name) for field in fields(Oracle)} | watched)
