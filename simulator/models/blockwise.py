"""The plan of quantisers and elementwise models, in which each block of x decides its own outputs."""

from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from zeroulp.simulator.formats import Array, type_name, widen
from zeroulp.simulator.models.model import Outline
from zeroulp.simulator.oracles import Oracle, get_oracle
from zeroulp.simulator.trace import Element, Index, Log, Trace

_R = TypeVar("_R", covariant=True)


class Steps(Protocol[_R]):
    def outline(self, x: Array) -> Outline: ...

    def run(self, x: Array, form: Oracle) -> _R:
        """`out`, of the shape of x. In a tuple it is followed by outputs with a value for each block."""


@dataclass(frozen=True)
class Blockwise(Generic[_R]):
    steps: Steps[_R]
    x: Array
    block: Index
    as_matrix: bool = False
    """The steps compute with x as rows of its last axis."""

    def outline(self) -> Outline:
        return self.steps.outline(self.x)

    def run(self, oracle: str | Oracle = "auto") -> _R:
        return self.steps.run(self.x, get_oracle(oracle))

    def trace(self, index: Index) -> Trace:
        which = tuple(i // size for i, size in zip(index, self.block, strict=True))
        within = tuple(i % size for i, size in zip(index, self.block, strict=True))
        spans: Any = (slice(n * size, (n + 1) * size) for n, size in zip(which, self.block, strict=True))
        x = self.x[(*spans, ...)]
        followed = within
        if self.as_matrix:
            followed = divmod(int(np.ravel_multi_index(within, x.shape)), x.shape[-1])
        log = Log(within=followed if x.size > 1 else None)
        log.add("load", widen(x[within]).item(), format=type_name(x))
        result: Any = self.steps.run(x, log.oracle())
        outputs = {"out": result} if isinstance(result, np.ndarray) else result._asdict()
        out = Element("out", index, outputs.pop("out")[(*within, None)])
        others = [Element(name, which[: y.ndim], y.ravel()) for name, y in outputs.items()]
        return Trace(log.steps, [out, *others])
