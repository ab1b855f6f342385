"""A reference's PyTorch operations, kept in float64 whatever types it names."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode

from zeroulp.conformance.observe.simulated.patches import patched
from zeroulp.conformance.verifying.callers import calling_line, is_users
from zeroulp.conformance.verifying.habits import Habits
from zeroulp.conformance.verifying.torch_operations import (
    Operation,
    Watcher,
    float64_by_default,
    is_narrow,
    may_be_rounded,
    tensors_in,
    wide_type,
)
from zeroulp.simulator.ptx.places import Place

aten = torch.ops.aten
_ROUND_TO_WHOLE = (
    *(aten.round, aten.round_, aten.floor, aten.floor_, aten.ceil, aten.ceil_, aten.trunc, aten.trunc_),
    *(aten.floor_divide, aten.floor_divide_, aten.bucketize),
)
_ONLY_MOVE = (
    *(
        aten.clone,
        aten.copy_,
        aten.cat,
        aten.stack,
        aten.index,
        aten.index_select,
        aten.index_put_,
        aten.gather,
    ),
    *(aten.constant_pad_nd, aten.repeat, aten.flip, aten.roll),
)
_FROM_NUMBERS = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
_EPS_OF_RMS_NORM = 3


@contextmanager
def widening(habits: Habits) -> Iterator[None]:
    limits_of = torch.finfo

    def noted_limits(dtype: Any = torch.float32) -> Any:
        if dtype is torch.float64 and is_users(sys._getframe(1)):
            habits.asks_limits = habits.asks_limits or calling_line()
        return limits_of(dtype)

    with float64_by_default(), patched(torch, "finfo", noted_limits), _Calls(habits), _Widening(habits):
        yield


class _Calls(TorchFunctionMode):  # type: ignore[misc]
    """For what PyTorch settles before it comes to an operation."""

    def __init__(self, habits: Habits) -> None:
        super().__init__()
        self._habits = habits

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        options = dict(kwargs or {})
        if func in _FROM_NUMBERS and options.get("dtype") in (torch.float32, torch.float16, torch.bfloat16):
            options["dtype"] = torch.float64
        if func in (torch.Tensor.numpy, torch.Tensor.__array__):
            self._habits.leaves_torch = True
        if func in (torch.nn.functional.rms_norm, torch.rms_norm):
            eps = args[_EPS_OF_RMS_NORM] if len(args) > _EPS_OF_RMS_NORM else options.get("eps")
            if eps is None:  # the default is the type's epsilon
                self._habits.asks_limits = self._habits.asks_limits or calling_line()
        return func(*args, **options)


class _Widening(Watcher):
    def __init__(self, habits: Habits) -> None:
        super().__init__()
        self._habits = habits
        self._codes: WeakKeyDictionary[Any, Place] = WeakKeyDictionary()
        """The storages that would have been rounded to 8 bits, with the line that asked for it."""
        self._own: WeakKeyDictionary[Any, None] = WeakKeyDictionary()

    def run(self, operation: Operation) -> Any:
        habits, given = self._habits, operation.tensors
        if operation.func is aten.view.dtype:
            if given[0].is_floating_point():
                habits.reads_bits = habits.reads_bits or calling_line()
            self._own[given[0].untyped_storage()] = None
        if operation.is_view:
            return operation()
        for x in operation.read:
            if x.untyped_storage() in self._codes and operation.packet not in _ONLY_MOVE:
                habits.uses_codes = habits.uses_codes or self._codes[x.untyped_storage()]
            if x.untyped_storage() not in self._own and may_be_rounded(x):
                habits.outside_tensors[x.untyped_storage().data_ptr()] = (
                    calling_line(),
                    torch.finfo(x.dtype).eps,
                )
        if operation.is_random:
            habits.is_random = habits.is_random or calling_line()
        if any(map(is_narrow, operation.written)):
            habits.rounds = habits.rounds or calling_line()
            return operation()
        result = operation.widened(lambda x: x.to(wide_type(x.dtype)))()
        self._note_rounding(operation, result)
        return result

    def _note_rounding(self, operation: Operation, result: Any) -> None:
        asked = operation.kwargs.get("dtype")
        of_floats = any(x.is_floating_point() for x in operation.tensors)
        if asked is not None and asked.is_floating_point and asked.itemsize == 1:
            self._codes[result.untyped_storage()] = calling_line()
        for x in operation.tensors if operation.packet in _ONLY_MOVE else ():
            if place := self._codes.get(x.untyped_storage()):
                self._codes[result.untyped_storage()] = place
        to_integers = operation.packet in (aten._to_copy, aten.copy_) and not any(
            x.is_floating_point() for x in tensors_in(result)
        )
        if of_floats and (to_integers or operation.packet in _ROUND_TO_WHOLE):
            self._habits.quantises = True
