"""The memory in which the splits of a split-K launch add up, and which launches share it."""

import threading
from functools import cache
from typing import Any

import numpy as np

from zeroulp.device.arrays import refuse_in_graph, view_of
from zeroulp.device.errors import LaunchError
from zeroulp.device.launch_cache import thread_token
from zeroulp.device.machine import import_cupy

_PER_THREAD_STREAM = 2  # cudaStreamPerThread: one handle, but another stream in each thread


class SplitKWorkspace:
    """The locks and running sums of split-K launches. It grows as needed, and serves one stream at a time.

    A lock that is not zero at a launch's start fails a device assertion, which ends the CUDA context.

    With `log=True`, `lock_log` is [tiles, 1 + splits] after each launch: how many blocks took the tile's
    lock, then their splits in the order in which they did.
    """

    def __init__(self, *, log: bool = False) -> None:
        self.locks: Any = None
        self.partials: Any = None
        self.lock_log: Any = None
        self._log = log
        self._ever_used: dict[int, Any] = {}  # a graph or a running launch may still point at these
        self._growing = threading.Lock()

    def launch_key(self) -> Any:
        """What a repeated launch must find unchanged."""
        return self.locks, self.partials, self._log

    def addresses(self, tiles: int, tile_elements: int, splits: int) -> tuple[int, int, int]:
        """Of the running sums, the locks and the log, after making room for a launch."""
        with self._growing:
            self.locks = locks = self._with_room("locks", self.locks, tiles, "int32")
            self.partials = sums = self._with_room(
                "partials", self.partials, tiles * tile_elements, "float32"
            )
        if self._log:
            refuse_in_graph("the locks cannot be logged")
            self.lock_log = import_cupy().zeros((tiles, 1 + splits), np.int32)
        return sums.data.ptr, locks.data.ptr, self.lock_log.data.ptr if self._log else 0

    def _with_room(self, name: str, buffer: Any, size: int, dtype: str) -> Any:
        cupy = import_cupy()
        if buffer is not None:
            view = view_of(f"the workspace's {name}", buffer, (dtype,), (None,))
            if view.is_torch or view.strides != (1,) or view.address % 16:
                raise LaunchError(f"the workspace's {name} must be a dense CuPy array, aligned to 16 bytes")
            if view.device != cupy.cuda.runtime.getDevice():
                raise LaunchError("the workspace is on another GPU than the arrays; make one for each GPU")
        if buffer is None or buffer.size < size:
            refuse_in_graph("pass a SplitKWorkspace that one earlier launch of this size has used")
            buffer = cupy.zeros(1 << (size - 1).bit_length(), dtype)
        self._ever_used[buffer.data.ptr] = buffer
        return buffer


def stream_workspace(device: int) -> SplitKWorkspace:
    """The workspace of CuPy's current stream, which no other stream uses."""
    handle = import_cupy().cuda.get_current_stream().ptr
    return _workspace_of(device, handle, thread_token() if handle == _PER_THREAD_STREAM else None)


@cache
def _workspace_of(device: int, stream: int, thread: object) -> SplitKWorkspace:
    return SplitKWorkspace()
