"""The one seam at which something else takes the place of the GPU, its driver and CuPy."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from zeroulp.device.compiler import Kernel
    from zeroulp.device.machine import Gpu


class StandIn(Protocol):
    @property
    def gpu(self) -> "Gpu": ...

    @property
    def cupy(self) -> Any:
        """As much of CuPy as the launchers use: arrays, their memory, and a current stream."""

    def encode_map(
        self,
        address: int,
        itemsize: int,
        shape: tuple[int, ...],
        strides: tuple[int, int],
        box_rows: int,
        box_bytes: int,
    ) -> Any:
        """An argument for `launch`. The slowest axis comes first in the shape, and last in the strides."""

    def launch(
        self,
        kernel: "Kernel",
        grid: tuple[int, ...],
        threads: int,
        arguments: tuple[Any, ...],
        shared_bytes: int,
    ) -> None:
        """It returns when the kernel has ended."""


STAND_IN: ContextVar[StandIn | None] = ContextVar("stand_in", default=None)
"""While it is set, this thread's launchers never reach a GPU."""
