"""The forms in which a model can run: the same instructions, as plain NumPy or as threaded Numba."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Protocol

from numpy.typing import ArrayLike

from zeroulp.simulator import formats
from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.arithmetic import float32, half, int8_sums, sfu_operations, tensor_core
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import Array, Format


class _Fma(Protocol):
    def __call__(self, a: ArrayLike, b: ArrayLike, c: ArrayLike, *, ftz: bool = False) -> Array: ...


class _Sfu(Protocol):
    def __call__(self, op: sfu_operations.Op, x: ArrayLike, divisor: ArrayLike | None = None) -> Array: ...


@dataclass(frozen=True)
class Oracle:
    """The instructions that a model is built from, and how to spread its output over them."""

    name: str
    chain: Callable[[Array, Array, Array | None, TensorCore], Array]
    fma: _Fma
    fma16: Callable[[ArrayLike, ArrayLike, ArrayLike, Format], Array]
    sfu: _Sfu
    tile: tuple[int, int]
    """The rows and columns that one call takes, sized for the cache. No bit depends on it."""
    threads: int = 1
    on_progress: Callable[[float], None] = lambda fraction: None
    take: Callable[[Array, Array], Array] = lambda x, rows: x[rows]
    """Some rows of an input, in the memory where this form works."""
    exact_sums: Callable[[Array, Array], Array] = int8_sums.exact_sums
    div: Callable[[ArrayLike, ArrayLike], Array] = float32.div
    round_to: Callable[..., Array] = formats.round_to
    offload: Callable[[int, TensorCore | None], "Oracle | None"] = lambda multiply_adds, core: None
    """Another form that would rather do a matrix product, if there is one."""

    def for_product(self, multiply_adds: int, core: TensorCore | None = None) -> "Oracle":
        """The form for one matrix product; no core means int8. Its operands must come through its `take`."""
        other = self.offload(multiply_adds, core)
        return replace(other, on_progress=self.on_progress) if other else self

    def add(self, a: ArrayLike, b: ArrayLike, *, ftz: bool = False) -> Array:
        return self.fma(a, 1.0, b, ftz=ftz)

    def mul(self, a: ArrayLike, b: ArrayLike, *, ftz: bool = False) -> Array:
        return self.fma(a, b, -0.0, ftz=ftz)

    def fill(self, out: Array, compute: Callable[[slice, slice], Array]) -> None:
        """Set each tile of a matrix to `compute(rows, columns)`."""
        (m, n), (height, width) = out.shape, self.tile
        while height > 32 and -(-m // height) * -(-n // width) < self.threads:
            height //= 2

        def store(tile: tuple[slice, slice]) -> None:
            out[tile] = compute(*tile)

        self.for_each(store, tiles_of(out.shape, height, width))

    @in_default_mode
    def for_each(self, work: Callable[[Any], None], items: Sequence[Any]) -> None:
        if len(items) == 1:  # starting a thread would take longer than much of such work
            work(items[0])
            return self.on_progress(1.0)
        with ThreadPoolExecutor(self.threads) as pool:
            # If the loop is interrupted, `map` cancels the items that have not started.
            for done, _ in enumerate(pool.map(work, items), 1):
                self.on_progress(done / len(items))


def tiles_of(shape: tuple[int, ...], height: int, width: int) -> list[tuple[slice, slice]]:
    m, n = shape
    return [
        (slice(i, min(i + height, m)), slice(j, min(j + width, n)))
        for i in range(0, m, height)
        for j in range(0, n, width)
    ]


@in_default_mode
def get_oracle(name: "str | Oracle" = "auto") -> Oracle:
    """`numpy` is the definition. `cpu`, which `auto` picks, gives the same bits from Numba on all cores."""
    if isinstance(name, Oracle):
        return name
    if name == "numpy":
        return Oracle("numpy", tensor_core.chain, float32.fma, half.fma16, sfu_operations.evaluate, (64, 256))
    if name in ("auto", "cpu"):
        from zeroulp.simulator.fast import chain as fast  # Numba is slow to import
        from zeroulp.simulator.fast import fma as fast_fma
        from zeroulp.simulator.fast import rounding as fast_rounding
        from zeroulp.simulator.fast import sfu as fast_sfu

        return Oracle(
            "cpu",
            fast.chain,
            fast_fma.fma,
            fast_fma.fma16,
            fast_sfu.evaluate,
            (512, 512),
            thread_count(),
            round_to=fast_rounding.round_to,
        )
    if name == "gpu":
        raise InputError("zeroulp.simulator runs on the CPU; for the oracle gpu, call zeroulp.predict")
    raise InputError(f"unknown oracle {name!r}; use auto, gpu, cpu or numpy")


ONE_THREAD = dict.fromkeys(("ZEROULP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
"""The environment that keeps a new process to one core."""


def thread_count() -> int:
    setting = os.environ.get("ZEROULP_THREADS")
    if not setting:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not setting.isdecimal() or int(setting) < 1:
        raise InputError(f"ZEROULP_THREADS is {setting!r}; set it to a whole number from 1 up, or unset it")
    return int(setting)
