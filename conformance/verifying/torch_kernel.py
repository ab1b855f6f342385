"""PyTorch's operations between a kernel's launches: they carry shadows on, and poison new memory."""

import ctypes
import weakref
from typing import Any

import numpy as np
import torch

from zeroulp.conformance.observe.host import to_numpy
from zeroulp.conformance.verifying.callers import calling_line
from zeroulp.conformance.verifying.torch_operations import Operation, Watcher, float64_by_default, tensors_in
from zeroulp.simulator.formats import Array, find_format
from zeroulp.simulator.ptx.shadows.findings import Rounding
from zeroulp.simulator.ptx.shadows.instrument import Shadows
from zeroulp.simulator.ptx.shadows.planes import is_float

aten = torch.ops.aten
_ALLOCATE = (
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted),
    *(aten.new_empty, aten.new_empty_strided),
)
_GIVE_EXACT_VALUES = (aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like, aten.new_ones)


class Poisoning(Watcher):
    """Fills new tensors with one byte."""

    def __init__(self, poison: int) -> None:
        super().__init__()
        self._poison = poison

    def run(self, operation: Operation) -> Any:
        result = operation()
        if operation.packet in _ALLOCATE and result.is_cpu:
            ctypes.memset(
                result.untyped_storage().data_ptr(), self._poison, result.untyped_storage().nbytes()
            )
        return result


class Following(Poisoning):
    """Does each operation twice: as it is, and in float64 on the shadows."""

    def __init__(self, poison: int, shadows: Shadows, read: set[int]) -> None:
        """`read` gets the address of each storage that an operation is given."""
        super().__init__(poison)
        self._shadows, self._planes, self._read = shadows, shadows.planes, read
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()

    def run(self, operation: Operation) -> Any:
        self._read.update(x.untyped_storage().data_ptr() for x in operation.tensors)
        if operation.is_view:
            return operation()
        is_exact = operation.packet in (*_ALLOCATE, *_GIVE_EXACT_VALUES)
        result = super().run(operation) if is_exact else self._with_shadows(operation)
        for storage in (x.untyped_storage() for x in tensors_in(result)):
            if storage not in self._watched:
                self._watched.add(storage)
                start = storage.data_ptr()
                weakref.finalize(storage, _forget, weakref.ref(self._planes), start, start + storage.nbytes())
        return result

    def _with_shadows(self, operation: Operation) -> Any:
        place, found, kept = calling_line(), self._shadows.findings, self._shadows.setting.kept
        has_notes = any(self._planes.has_notes(_array(x)) for x in operation.tensors)
        true = _results_in_float64(operation, self._shadow_of)
        exact = _results_in_float64(operation, _widened) if kept and kept.place == place else None
        result = operation()
        outputs = [*tensors_in(result), *operation.written]
        if true is None or [x.shape for x in true] != [x.shape for x in outputs]:
            if has_notes or any(x.is_floating_point() for x in operation.tensors):
                (found.losses if true is None else found.flips)[place] = None
            for x in outputs:
                self._planes.set_shadows(_array(x), None)
            return result
        if has_notes and not outputs:  # it gave a number of Python's
            found.losses[place] = None
        for number, (x, shadow) in enumerate(zip(map(_array, outputs), map(_array, true), strict=True)):
            if fmt := find_format(x.dtype) if is_float(x) else None:
                if (rounding := Rounding(place, fmt.name)) == kept and exact:
                    with np.errstate(invalid="ignore"):
                        error = x.astype(np.float64) - _array(exact[number])
                    shadow = shadow + np.where(np.isfinite(error), error, 0)
                self._planes.set_shadows(x, shadow)
                if self._planes.has_notes(x):
                    found.roundings[rounding] = None
            else:
                self._planes.set_shadows(x, None if np.array_equal(x, shadow) else shadow.astype(np.float64))
        return result

    def _shadow_of(self, x: Any) -> Any:
        if not self._planes.has_notes(array := _array(x)):
            return _widened(x)
        shadows, is_lost = self._planes.shadows_of(array)
        if is_lost:
            self._shadows.findings.losses[calling_line()] = None
        return torch.from_numpy(shadows).to(torch.float64 if x.is_floating_point() else x.dtype)


def _forget(planes: "weakref.ref[Any]", start: int, end: int) -> None:
    if alive := planes():
        alive.forget(start, end)


def _array(x: Any) -> Array:
    return to_numpy("a tensor", torch.view_as_real(x.resolve_conj()) if x.is_complex() else x)


def _widened(x: Any) -> Any:
    wide = torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else x.dtype
    return x.to(wide, copy=True)


def _results_in_float64(operation: Operation, of_tensor: Any) -> list[Any] | None:
    """The tensors that it gives, and those that it changes. None if it cannot be done."""
    if operation.is_random:  # float64's numbers would be others
        return None
    wide = operation.widened(of_tensor)
    try:
        with float64_by_default():
            return [*tensors_in(wide()), *wide.written]
    except (RuntimeError, IndexError, TypeError):
        return None
