"""PyTorch's operations between a kernel's launches: they carry shadows on, and poison new memory."""

import ctypes
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from zeroulp.conformance.observe.host import to_numpy
from zeroulp.conformance.observe.simulated.patches import patched
from zeroulp.conformance.verifying.callers import calling_line
from zeroulp.conformance.verifying.torch_operations import (
    Operation,
    Watcher,
    float64_by_default,
    is_plain,
    may_be_rounded,
    tensors_in,
    wide_type,
)
from zeroulp.simulator.formats import Array, find_format
from zeroulp.simulator.ptx.places import Place
from zeroulp.simulator.ptx.shadows.findings import Rounding
from zeroulp.simulator.ptx.shadows.instrument import Shadows
from zeroulp.simulator.ptx.shadows.planes import is_float

aten = torch.ops.aten
ALLOCATE = (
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
        if operation.packet in ALLOCATE and result.is_cpu:
            ctypes.memset(
                result.untyped_storage().data_ptr(), self._poison, result.untyped_storage().nbytes()
            )
        return result


class Following(Poisoning):
    """Does each operation twice: as it is, and in float64 on the shadows."""

    def __init__(self, poison: int, shadows: Shadows, inputs: Iterable[Any]) -> None:
        super().__init__(poison)
        self._shadows, self._planes = shadows, shadows.planes
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()
        self._inputs = weakref.WeakSet(x.untyped_storage() for x in inputs)
        self._is_busy = False
        self.read = set[int]()
        """The address of each storage that an operation was given."""
        self.outside_tensors: dict[int, tuple[Place, float]] = {}
        """As in `Habits`: neither inputs nor made by an operation, so they came with no shadows."""
        self.given_to_numpy: list[tuple[Array, Place]] = []
        """Those that had shadows."""

    @contextmanager
    def following(self) -> Iterator[None]:
        """With the ways out of a tensor that are no operations. A launch takes `data_ptr`."""
        with ExitStack() as stack:
            for name, note in (
                ("data_ptr", self._note_use),
                ("tolist", self._note_list),
                ("numpy", self._note_array),
            ):
                stack.enter_context(
                    patched(torch.Tensor, name, self._noting(getattr(torch.Tensor, name), note))
                )
            stack.enter_context(self)
            yield

    @contextmanager
    def _busy(self) -> Iterator[None]:
        before, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = before

    def _noting(self, method: Any, note: Callable[[Any], None]) -> Any:
        def note_and_call(x: Any, *args: Any, **options: Any) -> Any:
            if not self._is_busy and is_plain(x):
                with self._busy(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                    note(x)
            return method(x, *args, **options)

        return note_and_call

    def _note_use(self, x: Any) -> None:
        storage = x.untyped_storage()
        self.read.add(address := storage.data_ptr())
        is_known = storage in self._watched or storage in self._inputs or address in self.outside_tensors
        if not is_known and may_be_rounded(x):
            self.outside_tensors[address] = calling_line(), torch.finfo(x.dtype).eps

    def _note_list(self, x: Any) -> None:
        if self._planes.has_notes(_array(x)):
            self._shadows.findings.losses[calling_line()] = None

    def _note_array(self, x: Any) -> None:
        if self._planes.has_notes(array := _array(x)):
            self.given_to_numpy.append((array, calling_line()))

    def run(self, operation: Operation) -> Any:
        with self._busy():
            return operation() if operation.is_view else self._followed(operation)

    def _followed(self, operation: Operation) -> Any:
        for x in operation.read:
            self._note_use(x)
        is_exact = operation.packet in (*ALLOCATE, *_GIVE_EXACT_VALUES)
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
        true = _results_in_float64(operation, self._shadow_of, partial(self._shadows.of_number, place=place))
        exact = _results_in_float64(operation, _widened, float) if kept and kept.place == place else None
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
                if (overflows := np.isinf(x)).any() and (overflows := overflows & np.isfinite(shadow)).any():
                    found.overflows[place] = None
                    if self._shadows.setting.keeps_overflows:
                        shadow = np.where(overflows, x.astype(np.float64), shadow)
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
        made = torch.from_numpy(shadows)
        return torch.view_as_complex(made) if x.is_complex() else made.to(wide_type(x.dtype))


def _forget(planes: "weakref.ref[Any]", start: int, end: int) -> None:
    if alive := planes():
        alive.forget(start, end)


def _array(x: Any) -> Array:
    return to_numpy("a tensor", torch.view_as_real(x.resolve_conj()) if x.is_complex() else x)


def _widened(x: Any) -> Any:
    return x.to(wide_type(x.dtype), copy=True)


def _results_in_float64(operation: Operation, of_tensor: Any, of_number: Any) -> list[Any] | None:
    """The tensors that it gives, and those that it changes. None if it cannot be done."""
    if operation.is_random:  # float64's numbers would be others
        return None
    wide = operation.widened(of_tensor, of_number)
    try:
        with float64_by_default():
            return [*tensors_in(wide()), *wide.written]
    except (RuntimeError, IndexError, TypeError):
        return None
