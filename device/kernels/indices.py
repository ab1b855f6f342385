"""Group offsets and row indices, checked before a launch."""

from typing import Any

import numpy as np

from zeroulp.device.arrays import View, is_capturing, is_on_gpu, refuse_in_graph, view_of
from zeroulp.device.errors import LaunchError
from zeroulp.device.machine import import_cupy


def offsets_view(offsets: Any, groups: int, m: int, check: bool) -> View:
    host = _on_host("offsets", offsets, check)
    if host is not None:
        if len(host) != groups + 1:
            raise LaunchError(f"there are {len(host)} offsets, but {groups} groups need {groups + 1}")
        if host[0] != 0 or host[-1] != m or (host[1:] < host[:-1]).any():
            raise LaunchError(f"offsets must run from 0 to M = {m} and never fall, but are {host}")
    return _on_gpu("offsets", offsets, host, groups + 1)


def indices_view(indices: Any, rows: int, check: bool) -> View:
    host = _on_host("indices", indices, check)
    if host is not None and (outside := host[(host < 0) | (host >= rows)]).size:
        raise LaunchError(f"indices holds {outside[0]}, but a has rows 0 to {rows - 1}")
    return _on_gpu("indices", indices, host, None)


def integers_on_host(name: str, x: Any) -> Any:
    """Reading them back from the GPU waits for the stream."""
    if is_on_gpu(x):
        view = view_of(name, x, ("int32", "int64"), (None,))
        return view.as_cupy_codes().get().view(view.dtype) if view.shape[0] else np.zeros(0, int)
    host = np.asarray(x)
    if host.ndim != 1 or (host.size and host.dtype.kind not in "iu"):
        raise LaunchError(f"{name} is {host.dtype} {list(host.shape)}, but must be a list of integers")
    return host


def _on_host(name: str, x: Any, check: bool) -> Any:
    """The values, unless they are on the GPU and are not to be read back."""
    return None if is_on_gpu(x) and (not check or is_capturing()) else integers_on_host(name, x)


def _on_gpu(name: str, x: Any, host: Any, length: int | None) -> View:
    view = view_of(name, x, ("int32", "int64"), (length,)) if is_on_gpu(x) else None
    if view and (view.shape == (0,) or (view.itemsize, view.strides) == (4, (1,))):
        return view
    refuse_in_graph(f"{name} must be a contiguous int32 array on the GPU")
    values = view.as_cupy_codes() if view else import_cupy().asarray(host)
    return view_of(name, values.astype(np.int32, order="C"), ("int32",))
