"""Autotuning inside the block. Nothing can be timed, so a configuration is stated, or the first that fits.

Triton's own `Autotuner.run` does the rest, on a copy of the tuner whose cache belongs to the block.
"""

import copy
import ctypes
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from math import inf
from typing import Any

from triton import Config, knobs
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from zeroulp.conformance.observe.simulated.patches import SharedPatches, patched
from zeroulp.conformance.observe.simulated.session import Autotune, current_session
from zeroulp.conformance.observe.simulated.triton_arguments import buffers_in
from zeroulp.simulator.errors import InputError

_DOES_NOT_FIT = OutOfResources, CompileTimeAssertionFailure, PTXASError
_running: ContextVar[Any] = ContextVar("the copy of the tuner that is launching", default=None)


@dataclass(eq=False)
class _Block:
    autotune: Autotune
    caches: dict[Any, dict[Any, Any]] = field(default_factory=dict)
    """For each tuner that ran."""
    best_before: dict[Any, Any] = field(default_factory=dict)
    """Each tuner's `best_config`, which launchers read after a launch."""


_blocks: list[_Block] = []


def configuration() -> dict[str, object]:
    """That of the launch under way, if it is autotuned."""
    return dict(tuner.best_config.all_kwargs()) if (tuner := _running.get()) else {}


def _stated(tuner: Any, choice: Any) -> Any:
    """One of the tuner's own where it can be, as that has the kernel's `pre_hook`."""
    name, configs = tuner.base_fn.__name__, tuner.configs
    if isinstance(choice, Config):
        return next((x for x in configs if x.all_kwargs() == choice.all_kwargs()), choice)
    if isinstance(choice, Mapping):
        if found := [x for x in configs if choice.items() <= x.all_kwargs().items()]:
            return found[0]
        raise InputError(f"no configuration of {name} has {dict(choice)}; its first is {configs[0]}")
    if isinstance(choice, int) and 0 <= choice < len(configs):
        return configs[choice]
    raise InputError(
        f"the configuration stated for {name} is {choice!r:.80}, but must be a number from 0 to "
        f"{len(configs) - 1}, a dict of some of its values, or a triton.Config"
    )


def _fits(tuner: Any, config: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether Triton would time it. Its `pre_hook` may set a descriptor's shape, so it must run first."""
    values = {**kwargs, **config.all_kwargs()}
    if config.pre_hook:
        config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | values)
    try:
        if compiled := tuner.fn.run(*args, **values | {"warmup": True}):
            compiled._init_handles()
    except _DOES_NOT_FIT:
        return False
    return True


def _copy(tuner: Any, block: _Block, only: Any = None) -> Any:
    ours = copy.copy(tuner)
    ours.cache, ours.cache_results = block.caches.setdefault(tuner, {}), False
    ours.configs, found = [only] if only else tuner.configs, list[Any]()

    def bench(*args: Any, config: Any, **kwargs: Any) -> list[float]:
        if not found and _fits(tuner, config, args, kwargs):
            found.append(config)
        return [0.0 if any(config is x for x in found) else inf] * 3

    ours._bench = bench
    return ours


def _launch(run: Callable[..., Any], ours: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    __tracebackhide__ = True
    token = _running.set(ours)
    try:
        return run(ours, *args, **kwargs)
    finally:
        _running.reset(token)


def _launch_all(run: Callable[..., Any], tuner: Any, ours: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Each configuration gets the same memory. The one that would have run alone runs last."""
    __tracebackhide__ = True
    buffers = buffers_in(dict(zip(tuner.arg_names, args, strict=False)) | dict(kwargs))

    def contents() -> list[bytes]:
        return [ctypes.string_at(x.start, x.end - x.start) for x in buffers]

    def digests() -> list[bytes]:
        return [hashlib.sha256(x).digest() for x in contents()]

    _launch(run, ours, args, {**kwargs, "warmup": True})
    before, others = contents(), []
    ours.nargs = dict(zip(tuner.arg_names, args, strict=False))
    for config in ours.prune_configs(kwargs):
        if config is not ours.best_config and _fits(tuner, config, args, kwargs):
            _launch(run, _copy(tuner, _blocks[-1], config), args, kwargs)
            others.append((config, digests()))
        for buffer, saved in zip(buffers, before, strict=True):
            ctypes.memmove(buffer.start, saved, len(saved))
    count = len(current_session().launches)
    result, kept = _launch(run, ours, args, kwargs), digests()
    differing = [(config, theirs) for config, theirs in others if theirs != kept]
    if differing and len(current_session().launches) > count:
        config, theirs = differing[0]
        name = next(x.name for x, a, b in zip(buffers, kept, theirs, strict=True) if a != b)
        current_session().doubt_last_launch(
            f"A GPU picks its configuration by time, and {len(differing)} of the other {len(others)} give "
            f"other bits, such as ({config}) in {name}; state one with autotune=."
        )
    return result


def _patches() -> Iterator[AbstractContextManager[Any]]:
    run = Autotuner.run

    def run_simulated(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not _blocks or tuner is _running.get():
            return run(tuner, *args, **kwargs)
        block = _blocks[-1]
        stated = block.autotune.get(tuner.base_fn.__name__) if isinstance(block.autotune, Mapping) else None
        ours = _copy(tuner, block, None if stated is None else _stated(tuner, stated))
        if block.autotune == "all" and len(tuner.configs) > 1 and not kwargs.get("warmup"):
            result = _launch_all(run, tuner, ours, args, kwargs)
        else:
            result = _launch(run, ours, args, kwargs)
        block.best_before.setdefault(tuner, vars(tuner).get("best_config"))
        tuner.best_config = ours.best_config
        return result

    yield patched(Autotuner, "run", run_simulated)
    if getattr(knobs.autotuning, "listener", None):  # it would store our choices as measured ones
        yield patched(knobs.autotuning, "listener", None)


PATCHES = SharedPatches(_patches)


@contextmanager
def tuning(autotune: Autotune) -> Iterator[None]:
    with PATCHES:
        _blocks.append(block := _Block(autotune))
        try:
            yield
        finally:
            _blocks.remove(block)
            for tuner, best in block.best_before.items():
                vars(tuner).pop("best_config", None)
                if best:
                    tuner.best_config = best
    ran = sorted({tuner.base_fn.__name__ for tuner in block.caches})
    if isinstance(autotune, Mapping) and (unused := [name for name in autotune if name not in ran]):
        raise InputError(
            f"a configuration was stated for {unused[0]}, but no autotuned kernel of that name ran; "
            f"those that did: {', '.join(ran) or 'none'}"
        )
