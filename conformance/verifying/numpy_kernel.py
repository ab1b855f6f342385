"""NumPy's operations between a kernel's launches. Shadows cannot follow them, but they can be noticed."""

import ctypes
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from zeroulp.conformance.observe.simulated.patches import patched
from zeroulp.conformance.verifying.callers import calling_line, is_users
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.machine import Machine
from zeroulp.simulator.ptx.places import Place
from zeroulp.simulator.ptx.shadows.instrument import Shadows
from zeroulp.simulator.ptx.variables import PARAMETERS

Span = tuple[int, int]


def _bytes(span: Span) -> Array:
    return np.ctypeslib.as_array((ctypes.c_uint8 * (span[1] - span[0])).from_address(span[0]))


def _digest(span: Span) -> bytes:
    return hashlib.sha1(_bytes(span).data, usedforsecurity=False).digest()


@contextmanager
def poisoning(poison: int, places: list[Place]) -> Iterator[None]:
    """`np.empty` and `np.empty_like` fill what they give with one byte. `places` gets the user's calls."""

    def filling(allocate: Any) -> Any:
        def allocate_and_fill(*args: Any, **kwargs: Any) -> Any:
            if not (made := allocate(*args, **kwargs)).dtype.hasobject:
                ctypes.memset(made.ctypes.data, poison, made.nbytes)
            if is_users(sys._getframe(1)):
                places.append(calling_line())
            return made

        return allocate_and_fill

    with patched(np, "empty", filling(np.empty)), patched(np, "empty_like", filling(np.empty_like)):
        yield


class HostWrites:
    """An instrument round `Shadows`. It knows the bytes that the inputs held, and that each launch left."""

    def __init__(self, shadows: Shadows, inputs: Iterable[Array]) -> None:
        self._shadows, self.rules = shadows, shadows.rules
        self._inputs = {span: _digest(span) for span in map(byte_bounds, inputs)}
        self._left: dict[Span, Array] = {}

    def _is_known(self, span: Span) -> bool:
        for (start, end), held in reversed(self._left.items()):
            if start <= span[0] and span[1] <= end:
                return np.array_equal(held[span[0] - start : span[1] - start], _bytes(span))
        return any(x[0] <= span[0] and span[1] <= x[1] and _digest(x) == d for x, d in self._inputs.items())

    def check(self, span: Span, place: Place) -> None:
        """Memory that the host has written has no shadows, and unless it is a filling it may be rounded."""
        if span[1] > span[0] and not self._is_known(span):
            self._shadows.planes.forget(*span)
            if (held := _bytes(span)).min() != held.max():
                self._shadows.findings.losses[place] = None

    @contextmanager
    def watching(self, machine: Machine) -> Iterator[None]:
        regions = machine.memory.regions[PARAMETERS + 1 + len(machine.program.places.memory.regions) :]
        spans = [(x.host, x.host + x.size) for x in regions]
        for region, span in zip(regions, spans, strict=True):
            self.check(span, Place(f"NumPy's work on {region.name:.60} before {calling_line()}"))
        wholes = [
            whole
            for whole in (*self._inputs, *self._left)
            if any(whole != x and whole[0] <= x[0] and x[1] <= whole[1] for x in spans)
            and self._is_known(whole)
        ]
        with self._shadows.watching(machine):
            yield
        for span in (*spans, *wholes):
            if not self._is_known(span):
                self._left.pop(span, None)
                self._left[span] = _bytes(span).copy()
