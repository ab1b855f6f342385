"""Changes to single instructions of a user's model, made as it runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from zeroulp.conformance.diagnosis.stores import round_by, through
from zeroulp.simulator.formats import F32, Array, get_format
from zeroulp.simulator.oracles import Oracle
from zeroulp.simulator.watched import Op, Site

_OPERANDS: dict[Op, range] = {"add": range(2), "mul": range(2), "fma": range(3), "sfu": range(1, 2)}
"""Where the float32 operands are among the positional arguments."""
_NARROW_FORMATS = ("f16", "bf16")


class Narrowing(NamedTuple):
    site: Site
    operand: int | None
    """Its place among the arguments, or None for the result."""
    format: str


class Fusion(NamedTuple):
    product: Site
    sum: Site


@dataclass(frozen=True)
class Edits:
    """They stand in a replay for the steps that our own models have."""

    skipped: tuple[Site, ...] = ()
    truncated: tuple[Site, ...] = ()
    narrowed: tuple[Narrowing, ...] = ()
    fused: tuple[Fusion, ...] = ()
    unfused: tuple[Site, ...] = ()


@dataclass
class Openings:
    """What a run shows could be edited, in the order of first use."""

    roundings: dict[Site, str] = field(default_factory=dict)
    """With their formats."""
    narrowings: dict[Narrowing, None] = field(default_factory=dict)
    fusions: dict[Fusion, None] = field(default_factory=dict)
    fmas: dict[Site, None] = field(default_factory=dict)


def _float32(x: Any) -> Array:
    return np.asarray(x, np.float32)


def _holds(name: str, x: Array) -> bool:
    return np.array_equal(through(x, name), x, equal_nan=True)


class Editor:
    """The watcher of one run. It notes the openings, if given any to fill."""

    def __init__(self, edits: Edits, form: Oracle, openings: Openings | None = None) -> None:
        self._edits, self._form, self._openings = edits, form, openings
        self._products: dict[Site, tuple[Array, Array, Array]] = {}

    def __call__(
        self, site: Site, instruction: Callable[..., Array], args: tuple[Any, ...], options: dict[str, Any]
    ) -> Array:
        if len(args) < _OPERANDS.get(site.op, range(1)).stop:  # operands given by name are not followed
            return instruction(*args, **options)
        if site.op == "round_to":
            return self._rounding(site, args[0], instruction(*args, **options))
        operands = [
            self._narrowed(site, place, x) if place in _OPERANDS.get(site.op, ()) else x
            for place, x in enumerate(args)
        ]
        if site.op == "add" and (fused := self._fused(site, operands, options)) is not None:
            result = fused
        elif site in self._edits.unfused:
            result = self._form.add(self._form.mul(*operands[:2], **options), operands[2], **options)
        else:
            result = instruction(*operands, **options)
        if site.op == "mul":
            self._products[site] = (
                np.array(result),
                np.array(operands[0], np.float32),
                np.array(operands[1], np.float32),
            )
        if site.op == "fma" and self._openings:
            self._openings.fmas[site] = None
        return np.asarray(self._narrowed(site, None, result)) if result.dtype == F32.dtype else result

    def _rounding(self, site: Site, x: Any, rounded: Array) -> Array:
        fmt = get_format(rounded.dtype)
        if self._openings and fmt != F32:
            self._openings.roundings[site] = fmt.name
        if site in self._edits.skipped:
            return _float32(x)
        return (
            round_by("truncated toward zero", _float32(x), fmt) if site in self._edits.truncated else rounded
        )

    def _narrowed(self, site: Site, place: int | None, x: Any) -> Any:
        for narrowing in (Narrowing(site, place, name) for name in _NARROW_FORMATS):
            if narrowing in self._edits.narrowed:
                x = through(_float32(x), narrowing.format)
            elif self._openings and not _holds(narrowing.format, _float32(x)):
                self._openings.narrowings[narrowing] = None
        return x

    def _fused(self, site: Site, operands: list[Any], options: dict[str, Any]) -> Array | None:
        """A product is known by its values, which outlive a copy or a change of sign."""
        for term, other in (operands, operands[::-1]):
            for source, (product, a, b) in self._products.items():
                fusion = Fusion(source, site)
                if not (self._openings or fusion in self._edits.fused):
                    continue
                for sign in (1, -1):
                    if np.array_equal(sign * product, term, equal_nan=True):
                        if not self._openings:
                            return self._form.fma(sign * a, b, other, **options)
                        self._openings.fusions[fusion] = None
        return None
