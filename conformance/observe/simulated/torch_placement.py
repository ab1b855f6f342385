"""`device="cuda"`, `.cuda()` and `.to("cuda")` inside the block: the tensor stays in the CPU's memory.

A move between host and device still copies, or a kernel that works in place would change the host's tensor.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import _device as default_device

from zeroulp.conformance.observe.simulated import torch_unwritten
from zeroulp.conformance.observe.simulated.patches import SharedPatches, patched
from zeroulp.conformance.observe.simulated.torch_cuda import DEVICE, names_a_gpu

_on_device: WeakSet[Any] = WeakSet()
"""Storages that would be on the GPU: placed there by name, or computed from one that was."""


def _storage(x: object) -> Any:
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter)
    return x.untyped_storage() if is_plain and torch._C._has_storage(x) else None  # type: ignore[attr-defined]


def _is_on_device(x: object) -> bool:
    return (storage := _storage(x)) is not None and storage in _on_device


def _placed(x: Any) -> Any:
    if (storage := _storage(x)) is not None:
        _on_device.add(storage)
    return x


def _cuda(x: Any, device: object = None, non_blocking: bool = False, **options: Any) -> Any:
    return _to(x, "cuda", **options)


def _cpu(x: Any, **options: Any) -> Any:
    return _to(x, "cpu", **options)


def _to(x: Any, *args: Any, **options: Any) -> Any:
    if "device" in options:
        args = options.pop("device"), *args
    target, *rest = args or [None]
    if names_a_gpu(target):
        moved = x.to("cpu", *rest, **options)
        is_host_tensor = moved is x and _storage(x) is not None and not _is_on_device(x)
        return _placed(x.clone() if is_host_tensor else moved)
    moved = x.to(*args, **options)
    if target is DEVICE or not isinstance(target, str | torch.device):
        return _placed(moved) if _is_on_device(x) or _is_on_device(target) else moved
    return x.clone() if moved is x and _is_on_device(x) else moved


def _device(*args: Any, **options: Any) -> Any:
    return torch.device("cuda", 0) if args and args[0] is DEVICE else torch.device(*args, **options)


_INSTEAD: dict[Any, Callable[..., Any]] = {
    torch.Tensor.cuda: _cuda,
    torch.Tensor.cpu: _cpu,
    torch.Tensor.to: _to,
    torch.Tensor.pin_memory: lambda x, device=None: x.clone(),
    torch.Tensor.record_stream: lambda x, stream: None,
    torch.device: _device,
}


class _Placement(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        result = self._call(func, types, args, options := dict(kwargs or {}))
        if PATCHES.are_applied:
            again = None if _is_custom(func) else partial(self._call, func, types)
            torch_unwritten.watch(func, args, options, result, again)
        return result

    def _call(self, func: Any, types: Any, args: Any, options: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if not PATCHES.are_applied or func is torch._C._nn._parse_to:
            return func(*args, **options)
        if instead := _INSTEAD.get(func):
            return instead(*args, **options)
        device = options.get("device")
        if device is None and func in default_device._device_constructors():
            device = default_device.CURRENT_DEVICE
        if options.get("pin_memory"):
            options["pin_memory"] = False
        if names_a_gpu(device):
            made = func(*args, **options | {"device": "cpu"})
            # `as_tensor` and `asarray` may give the host's own memory.
            is_shared = func in (torch.as_tensor, torch.asarray) and not any(map(_is_on_device, args))
            return _placed(made.clone() if is_shared else made)
        result = (
            _call_custom(func, args, options) if _is_custom(func) and not types else func(*args, **options)
        )
        if device is DEVICE or (device is None and any(map(_is_on_device, args))):
            return _placed(result) if not any(result is x for x in args) else result
        return result


def _is_custom(func: object) -> bool:
    """Whether it is an operator that a library registered, whose Python code may name a device too."""
    if isinstance(func, torch._ops.OpOverload):
        func = func.overloadpacket
    return isinstance(func, torch._ops.OpOverloadPacket) and not func._qualified_op_name.startswith(
        ("aten::", "prim::", "profiler::")
    )


def _call_custom(func: Any, args: Any, options: dict[str, Any]) -> Any:
    """PyTorch turns a mode off while it handles a call. This enters the dispatcher with ours on again."""
    if _get_current_function_mode_stack():
        return func(*args, **options)
    if isinstance(func, torch._ops.OpOverloadPacket):
        func = getattr(func, torch._C._jit_resolve_packet(func._qualified_op_name, *args, **options))
    with _mode_on():
        return torch._C._dispatch_call_boxed(func._handle, *args, **options)


@contextmanager
def _mode_on() -> Iterator[None]:
    if any(isinstance(mode, _Placement) for mode in _get_current_function_mode_stack()):
        yield
        return
    _push_mode(ours := _Placement())
    try:
        yield
    finally:
        # Fixtures need not close in order, so other modes may lie above ours.
        modes = [_pop_mode() for _ in _get_current_function_mode_stack()]
        for mode in reversed(modes):
            if mode is not ours:
                _push_mode(mode)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.mode = SharedPatches(lambda: iter([_mode_on()]))


_THIS_THREAD = _Thread()


def _patches() -> Iterator[AbstractContextManager[Any]]:
    run_backward = torch.autograd._engine_run_backward

    def run_backward_with_placement(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with _mode_on():
            return run_backward(*args, **kwargs)

    yield patched(torch.autograd, "_engine_run_backward", run_backward_with_placement)


PATCHES = SharedPatches(_patches)


@contextmanager
def placement() -> Iterator[None]:
    """For this thread, with its backward passes and its custom operators."""
    with PATCHES, _THIS_THREAD.mode:
        yield
