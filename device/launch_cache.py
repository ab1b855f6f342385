"""Launching again without checking again: a launcher's work is remembered for the arguments that it saw.

What may be repeated is what a CUDA graph may hold, so the same calls that guard a capture guard this.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

_P = ParamSpec("_P")
_R = TypeVar("_R")
_MOST_PLANS = 4096


@dataclass
class _Plan:
    launches: list[Callable[[], int]] = field(default_factory=list)
    repeatable: bool = True
    device: int | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.plan: _Plan | None = None
        self.token = object()


_current = _Thread()


def thread_token() -> object:
    """What tells this thread from every other. A thread's number may be given out again, but this is not."""
    return _current.token


def note_launch(launch: Callable[[], int], device: int) -> None:
    if _current.plan:
        _current.plan.device = device
        _current.plan.launches.append(launch)


def note_one_off() -> None:
    """The launcher is reading memory back, or making some: that cannot be left out the next time."""
    if _current.plan:
        _current.plan.repeatable = False


def _cupy_key(x: Any) -> Any:
    return x.data.ptr, x.shape, x.strides, x.dtype


def _torch_key(x: Any) -> Any:
    return x.data_ptr(), x.shape, x.stride(), x.dtype


def _fields_key(x: Any) -> Any:
    return tuple([_keys[type(value)](value) for value in vars(x).values()])


class _Keys(dict[type, Callable[[Any], Any]]):
    """For each type of argument, what tells two of them apart."""

    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
        if cupy and issubclass(kind, cupy.ndarray):
            self[kind] = _cupy_key
        elif torch and issubclass(kind, torch.Tensor):
            self[kind] = _torch_key
        elif issubclass(kind, tuple | list):
            self[kind] = lambda items: tuple([_keys[type(x)](x) for x in items])
        elif is_dataclass(kind):
            self[kind] = _fields_key
        elif issubclass(kind, float | np.floating):  # 0.0 and -0.0 are equal, and give different bits
            self[kind] = lambda x: (kind, float(x).hex())
        elif hasattr(kind, "launch_key"):  # an object that owns memory, which must not be kept alive
            self[kind] = lambda x: (weakref.ref(x), _keys[tuple](x.launch_key()))
        elif kind.__hash__ is object.__hash__ and kind.__weakrefoffset__:
            self[kind] = weakref.ref
        else:
            self[kind] = lambda x: (kind, x)
        return self[kind]


_keys = _Keys()


def _current_stream(x: Any) -> int:
    if _keys[type(x)] is _torch_key:
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(x.get_device()))
    return int(sys.modules["cupy"].cuda.get_current_stream().ptr)


def _maker_like(out: Any) -> Callable[[], Any]:
    if _keys[type(out)] is _torch_key:
        return partial(sys.modules["torch"].empty, out.shape, dtype=out.dtype, device=out.device)
    return partial(sys.modules["cupy"].empty, out.shape, out.dtype)


def with_launch_cache(*outputs: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """For a launcher that returns its keyword arguments `outputs`, and makes those that are not given."""

    def decorate(launcher: Callable[_P, _R]) -> Callable[_P, _R]:
        plans: dict[Any, list[Callable[[], int]]] = {}
        makers: dict[Any, Callable[[], Any]] = {}
        first_name = launcher.__code__.co_varnames[0]

        @wraps(launcher)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                first = args[0] if args else kwargs[first_name]
                values = [_keys[type(x)](x) for x in (*args, *kwargs.values())]
                device = sys.modules["cupy"].cuda.runtime.getDevice()
                # The handle of the per-thread default stream means another stream in each thread.
                key: Any = _current.token, _current_stream(first), device, *kwargs, *values
                maker = makers.get(key)
            except (TypeError, KeyError, AttributeError, RuntimeError, ImportError):
                first = None
            if first is None:
                return launcher(*args, **kwargs)  # which has the words for what is wrong, if anything is
            if maker:
                kwargs["out"] = out = maker()
                key = key, _keys[type(out)](out)
            # Where a repeated launch fails, the long way says why.
            if (plan := plans.get(key)) and not any(launch() for launch in plan):
                return kwargs["out"] if len(outputs) == 1 else tuple([kwargs[name] for name in outputs])

            _current.plan = made = _Plan()
            try:
                result = launcher(*args, **kwargs)
            finally:
                _current.plan = None
            if len(plans) + len(makers) >= _MOST_PLANS:
                plans.clear()
                makers.clear()
            if made.device != device:
                return result
            if made.repeatable:
                plans[key] = made.launches
            elif len(outputs) == 1 and kwargs.get("out") is None and kwargs.get("stream") is None:
                makers[key] = _maker_like(result)
            return result

        return call

    return decorate
