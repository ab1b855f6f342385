"""The special function unit as a model."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from zeroulp.simulator.arithmetic.sfu_operations import OPERATIONS, Op, get_operation
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import F32, Array, type_name, widen
from zeroulp.simulator.matrices import as_float32
from zeroulp.simulator.models.coverage import HOPPERS_SFU
from zeroulp.simulator.models.model import Model, Outline, Problem
from zeroulp.simulator.models.plans import OracleOption, planner, runs_plan
from zeroulp.simulator.oracles import Oracle, get_oracle
from zeroulp.simulator.trace import Element, Index, Log, Trace

_CHUNK_ELEMENTS = 1 << 16  # keeps the definitions' temporaries in cache


@dataclass(frozen=True)
class Evaluation:
    op: Op
    operands: tuple[Array, ...]
    """As float32, and of one shape."""
    loaded_types: tuple[str, ...]
    """Those in which they were given, for a trace."""

    def outline(self) -> Outline:
        return {"out": (self.operands[0].shape, OPERATIONS[self.op].fmt.dtype)}

    def run(self, oracle: str | Oracle = "auto") -> Array:
        form, out = get_oracle(oracle), np.empty(*self.outline()["out"])
        sources = [x.reshape(-1) for x in self.operands]
        for start in range(0, out.size, _CHUNK_ELEMENTS):
            part = slice(start, start + _CHUNK_ELEMENTS)
            out.reshape(-1)[part] = form.sfu(self.op, *(x[part] for x in sources))
        return out

    def trace(self, index: Index) -> Trace:
        log, values = Log(), [x[(*index, None)] for x in self.operands]
        for value, loaded_type in zip(values, self.loaded_types, strict=True):
            log.add("load", value.item(), format=loaded_type)
        return Trace(log.steps, [Element("out", index, log.oracle().sfu(self.op, *values))])


@runs_plan(HOPPERS_SFU)
def sfu(
    x: Array, divisor: Array | None = None, *, op: Op, arch: str = "hopper", **_: Unpack[OracleOption]
) -> Evaluation:
    """One of the hardware's approximate functions or divisions, or CUDA's exp2f, expf or logf.

    A division takes `divisor`, which is broadcast to the shape of x.
    """
    get_operation(op, divisor is not None)
    given = {"x": x} if divisor is None else {"x": x, "divisor": divisor}
    operands = [as_float32(name, value) for name, value in given.items()]
    # A trace names the type in which each was given.
    types = [
        type_name(y if isinstance(y, np.ndarray) else z)
        for y, z in zip(given.values(), operands, strict=True)
    ]
    try:
        return Evaluation(op, tuple(np.broadcast_to(y, operands[0].shape) for y in operands), tuple(types))
    except ValueError:
        raise InputError(
            f"divisor has the shape {operands[1].shape}, but must broadcast to that of x, {operands[0].shape}"
        ) from None


def sfu_float64(x: Array, divisor: Array | None = None, *, op: Op, **_: Any) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(OPERATIONS[op].float64(*(widen(y) for y in (x, divisor) if y is not None)))


def _suitable_ops(problem: Problem) -> list[Op]:
    """Those that take these tensors. A 16-bit one needs an x of its own type."""
    return [
        op
        for op, operation in OPERATIONS.items()
        if operation.takes_divisor == ("divisor" in problem.inputs)
        and (operation.fmt == F32 or operation.fmt.dtype == problem.inputs["x"].dtype)
    ]


MODEL = Model(
    "sfu", sfu, sfu_float64, family="elementwise", plan=planner(sfu), searched={"op": _suitable_ops}
)
