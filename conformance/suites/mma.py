"""Raw dumps round `mma.sync`: fragments, matrix moves, the epilogue's rearrangement and the block order."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.observe.harness import Harness
from zeroulp.conformance.suites.instructions import step_inputs
from zeroulp.conformance.suites.steps import step_float64
from zeroulp.device.compiler import Kernel
from zeroulp.device.kernels.tiling import Tiling
from zeroulp.device.probes import mma
from zeroulp.simulator.architectures import tensor_core
from zeroulp.simulator.formats import FORMATS, Array
from zeroulp.simulator.layouts.core import Layout
from zeroulp.simulator.layouts.mma import Rearrangement, ldmatrix, mma_fragment, stmatrix, threadblock_swizzle
from zeroulp.simulator.oracles import Oracle


def _through(layout: Layout, stack: Array) -> Array:
    """Each array of a stack, read at the places that the layout gives."""
    return np.stack([x[layout.table()] for x in stack])


def _fragment_inputs(dtype: Any) -> Tensors:
    """Registers, [instructions, lane, element]. The floats are corners of the hard `wgmma` steps."""
    if dtype == "int8":
        draws = Draws("mma")
        x = {
            name: draws.integers((4, rows, 32), -128, 127).astype(np.int8)
            for name, rows in (("a", 16), ("b", 8))
        }
        x["c"] = draws.integers((4, 16, 8), -(2**30), 2**30).astype(np.int32)
    else:
        steps = [step_inputs(FORMATS[dtype], FORMATS[dtype], seed) for seed in range(4)]
        corners = {"a": np.s_[:, :16], "b": np.s_[:, :8], "c": np.s_[:, :16, :8]}
        x = {name: np.concatenate([step[name][corner] for step in steps]) for name, corner in corners.items()}
    return {operand: _through(mma_fragment(operand, dtype), matrices) for operand, matrices in x.items()}


def _launch_fragments(gpu: Harness, x: Tensors, *, kernel: Kernel) -> None:
    a, b, c = (gpu.upload(x[name]) for name in "abc")
    mma.mma_raw(kernel, a, b, c, gpu.output("registers", x["c"].shape, x["c"].dtype))


def _matrices(dtype: Any, x: Tensors) -> list[Array]:
    operands: Any = "abc"
    return [_through(mma_fragment(operand, dtype).inverse, x[operand]) for operand in operands]


def _fragments_float64(dtype: str, x: Tensors) -> Array:
    return _through(mma_fragment("c"), step_float64(dict(zip("abc", _matrices(dtype, x), strict=True))))


def _predict_fragments(dtype: str, x: Tensors, oracle: Oracle) -> Tensors:
    a, b, c = _matrices(dtype, x)
    if dtype == "int8":
        d = c + a.astype(np.int32) @ b.astype(np.int32).swapaxes(1, 2)
    else:
        d = np.stack([oracle.chain(a[i], b[i], c[i], tensor_core(a, b)) for i in range(len(a))])
    return {"registers": _through(mma_fragment("c"), d)}


def _launch_moves(gpu: Harness, x: Tensors) -> None:
    mma.matrix_moves(gpu.upload(x["x"]), gpu.output("out", (4, 32, 8), np.uint16))


def _predict_moves(x: Tensors, _: Oracle) -> Tensors:
    loads = [x["x"][ldmatrix(4, flip).table()].reshape(32, 8) for flip in (False, True)]
    stores = [x["x"].reshape(32, 4, 2)[stmatrix(4, flip).inverse.table()] for flip in (False, True)]
    return {"out": np.stack(loads + stores)}


def _launch_rearrangement(gpu: Harness, _: Tensors, *, tiling: Tiling, k_groups: int) -> None:
    image = gpu.output("image", (k_groups, tiling.tile_m, tiling.tile_n + 8), np.int32)
    threads = tiling.threads(k_groups)
    runs = gpu.output("runs", (threads, k_groups, tiling.tile_m * tiling.tile_n // 4 // threads, 4), np.int32)
    mma.rearrangement(tiling, k_groups, image, runs)


def _predict_rearrangement(plan: Rearrangement, *_: object) -> Tensors:
    image, places = np.full((plan.k_groups, plan.tile_m, plan.pitch_words), -1, np.int32), plan.writes.table()
    image[places] = np.arange(places[0].size).reshape(places[0].shape)
    return {"image": image, "runs": _through(plan.reads, image).swapaxes(0, 1)}


def _launch_order(gpu: Harness, _: Tensors) -> None:
    for swizzle in range(4):
        mma.block_order(swizzle, gpu.output(f"swizzle{swizzle}", (3 << swizzle, 16 >> swizzle, 2), np.int32))


def _predict_order(*_: object) -> Tensors:
    return {
        f"swizzle{s}": np.stack(threadblock_swizzle(3, 16, s).table(), -1).astype(np.int32) for s in range(4)
    }


def cases() -> Iterator[Case]:
    for dtype in ("f16", "bf16", "int8"):
        kernel = mma.kernel_for("mma_raw", "i8" if dtype == "int8" else dtype)
        yield Case(
            f"mma/fragments_{dtype}",
            "Single mma.sync instructions, from and to raw registers",
            "mma_fragment",
            kernel,
            partial(_fragment_inputs, dtype),
            partial(_launch_fragments, kernel=kernel),
            partial(_predict_fragments, dtype),
            partial(_fragments_float64, dtype),
        )
    yield Case(
        "mma/matrix_moves",
        "ldmatrix.x4 and stmatrix.x4, plain and transposed",
        "ldmatrix",
        mma.kernel_for("matrix_moves"),
        lambda: {"x": np.arange(256, dtype=np.uint16).reshape(32, 8)},
        partial(_launch_moves),
        _predict_moves,
    )
    for tiling, groups in ((Tiling(), 1), (Tiling(tile_m=16, tile_n=128, warps_m=1, warps_n=4), 2)):
        plan = Rearrangement(tiling.tile_m, tiling.tile_n, tiling.warps_m, tiling.warps_n, groups)
        yield Case(
            f"mma/rearrangement_{tiling.tile_m}x{tiling.tile_n}",
            "The epilogue's image in shared memory, and what each thread reads back",
            "Rearrangement",
            mma.kernel_for("rearrangement", "i8", tiling, groups),
            dict,
            partial(_launch_rearrangement, tiling=tiling, k_groups=groups),
            partial(_predict_rearrangement, plan),
        )
    about, kernel = "The tile that each block of the grid takes", mma.kernel_for("block_order")
    launch = partial(_launch_order)
    yield Case("mma/block_order", about, "threadblock_swizzle", kernel, dict, launch, _predict_order)
