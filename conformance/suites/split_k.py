"""Our split-K GEMM against `lmdeploy.gemm`, and its epilogue alone against `lmdeploy.epilogue`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from zeroulp.conformance.families.matmul.inputs.halves import cancelling, extremes, hard_partials, ordinary
from zeroulp.conformance.observe.cases import Case, Tensors, from_model
from zeroulp.conformance.observe.harness import DENSE, Harness, Placement
from zeroulp.conformance.suites.shipped_captures import shipped_captures
from zeroulp.device.kernels.split_k import choose_tiling, epilogue, epilogue_kernel, gemm_kernel, gemm_split_k
from zeroulp.device.kernels.tiling import Tiling
from zeroulp.device.kernels.workspace import SplitKWorkspace
from zeroulp.simulator.formats import FORMATS
from zeroulp.simulator.layouts.tiles import mma_tile
from zeroulp.simulator.matrices import ceil_div
from zeroulp.simulator.oracles import Oracle
from zeroulp.simulator.semaphore.interleavings import lock_order

SQUARE = Tiling()
HOPPER_SHARED_BYTES = 227 * 1024
STORAGE = {"dense": DENSE, "padded": Placement(16), "awkward": Placement(7, shift=1)}


def _output(gpu: Harness, m: int, n: int, params: dict[str, Any], storage: Placement = DENSE) -> Any:
    width = n // 2 if params.get("gated_silu") else n
    return gpu.output("out", (m, width), FORMATS[params["out_dtype"]].dtype, storage)


def _tile_count(x: Tensors, tiling: Tiling) -> int:
    """Each group may start a row of tiles of its own."""
    m, n = len(x.get("indices", x["a"])), x["b"].shape[-2]
    row_tiles = m // tiling.tile_m + len(x["b"]) if "offsets" in x else ceil_div(m, tiling.tile_m)
    return row_tiles * ceil_div(n, tiling.tile_n)


def _launch_gemm(
    gpu: Harness, x: Tensors, *, tiling: Tiling, storage: Placement, listed: bool, watched: bool, params: Any
) -> None:
    arrays = {name: gpu.upload(array, storage) for name, array in x.items()}
    if listed:  # each group's matrix in memory of its own, with its own pitch
        arrays["b"] = [gpu.upload(matrix, Placement(8 << group % 4)) for group, matrix in enumerate(x["b"])]
    out = _output(gpu, len(x.get("indices", x["a"])), x["b"].shape[-2], params, storage)
    workspace, tiles = SplitKWorkspace(log=watched), _tile_count(x, tiling)
    workspace.partials = gpu.scratch("partials", tiles * tiling.tile_m * tiling.tile_n)
    workspace.locks = gpu.output("locks", (tiles,), np.int32)
    workspace.locks.fill(0)
    gemm_split_k(**arrays, **params, out=out, tiling=tiling, workspace=workspace)
    if watched:
        gpu.copy_out("lock_log", workspace.lock_log)


def _predict_gemm(
    model: Any, tiling: Tiling, watched: bool, params: dict[str, Any], x: Tensors, oracle: Oracle
) -> Tensors:
    """The model's output, with the locks and their log as the protocol leaves them."""
    want = {**model(x, oracle), "locks": np.zeros(_tile_count(x, tiling), np.int32)}
    if watched:
        order = lock_order(min(params["splits"], ceil_div(x["a"].shape[1], params.get("tile_k", 64))))
        want["lock_log"] = np.tile(np.array([len(order), *order], np.int32), (len(want["locks"]), 1))
    return want


def gemm_case(
    name: str,
    about: str,
    inputs: Callable[[], Tensors],
    operands: str = "f16",
    tiling: Tiling = SQUARE,
    storage: str = "dense",
    listed: bool = False,
    watched: bool = False,
    **params: Any,
) -> Case:
    """`watched` logs the locks. It is for dense problems with several splits, where each tile takes one."""
    params = {"out_dtype": operands, **params}
    model = from_model("lmdeploy.gemm", **params)
    model["predict"] = partial(_predict_gemm, model["predict"], tiling, watched, params)
    if watched:
        about += "; the order in which blocks took each lock is held to the protocol"
    tile_k, k_groups, place = params.get("tile_k", 64), params.get("k_groups", 1), STORAGE[storage]
    return Case(
        name=f"split_k/{name}",
        about=about,
        kernel=gemm_kernel(tiling, operands, params["out_dtype"], tile_k, k_groups),
        inputs=inputs,
        launch=partial(
            _launch_gemm, tiling=tiling, storage=place, listed=listed, watched=watched, params=params
        ),
        tile=mma_tile(tiling.tile_m, tiling.tile_n, tiling.warps_m, tiling.warps_n),
        **model,
    )


def _launch_epilogue(gpu: Harness, x: Tensors, *, params: dict[str, Any]) -> None:
    _, m, n = x["partials"].shape
    out = _output(gpu, m, n, params)
    epilogue(**{name: gpu.upload(array) for name, array in x.items()}, **params, out=out)


def epilogue_case(name: str, about: str, inputs: Callable[[], Tensors], **params: Any) -> Case:
    return Case(
        name=f"epilogue/{name}",
        about=about,
        kernel=epilogue_kernel(params["out_dtype"]),
        inputs=inputs,
        launch=partial(_launch_epilogue, params=params),
        **from_model("lmdeploy.epilogue", **params),
    )


def _value_cases(fmt: str) -> Iterator[Case]:
    inputs: Callable[[], Tensors] = partial(ordinary, fmt, 67, 75, 203)
    yield gemm_case(f"one_chain_{fmt}", "One split, ragged M, N and K", inputs, fmt, storage="padded")

    about, inputs = (
        "The order of the sum over splits and K groups, on sums that cancel",
        partial(cancelling, fmt),
    )
    for groups, tiling in ((1, SQUARE), (2, SQUARE), (4, Tiling(tile_m=32, warps_m=1))):
        params: dict[str, Any] = {"splits": 3, "k_groups": groups, "out_dtype": "f32"}
        yield gemm_case(f"cancel_{groups}_groups_{fmt}", about, inputs, fmt, tiling, watched=True, **params)

    about, inputs = "From subnormals to overflow", partial(extremes, fmt)
    yield gemm_case(f"extremes_{fmt}", about, inputs, fmt, splits=2, out_dtype="f32")

    about = "Scale and bias, alpha and beta, and gated SiLU"
    params = {"splits": 2, "alpha": 0.7, "beta": -1.3, "gated_silu": True}
    for out in (fmt, "f32"):
        inputs = partial(ordinary, fmt, 35, 70, 200, out, scale_bias=True)
        yield gemm_case(f"all_stages_{fmt}_to_{out}", about, inputs, fmt, out_dtype=out, **params)


def _f16(*sizes: Any, **options: Any) -> Callable[[], Tensors]:
    return partial(ordinary, "f16", *sizes, **options)


def _shape_cases() -> Iterator[Case]:
    yield gemm_case("one_element", "M = N = K = 1", _f16(1, 1, 1))
    about = "N = 31, of which the original drops 15; misaligned"
    yield gemm_case("any_n", about, _f16(9, 31, 77), storage="awkward", alpha=3.0)
    yield gemm_case("uneven_splits", "13 tiles of K in 5 splits", _f16(9, 70, 820), splits=5, watched=True)
    yield gemm_case(
        "too_many_splits", "More splits than tiles of K", _f16(9, 70, 130), splits=9, watched=True
    )
    yield gemm_case("shallow_tiles", "tile_k = 16", _f16(9, 70, 100), splits=3, tile_k=16, out_dtype="f32")
    yield gemm_case(
        "deep_tiles", "tile_k = 256", _f16(9, 70, 900), splits=3, tile_k=256, k_groups=2, out_dtype="f32"
    )
    about = "2,560 blocks, more than fit at once"
    yield gemm_case("crowded", about, _f16(1, 2560, 1024), splits=64, tile_k=16, watched=True)

    rows = (0, 70, 1, 0, 9)
    yield gemm_case("blocked", "Groups, some empty", _f16(rows, 70, 136, "f16"), splits=2, beta=1.0)
    about = "Each group's B at its own address and pitch"
    yield gemm_case("blocked_table", about, _f16(rows, 70, 136), splits=2, listed=True)
    yield gemm_case("indexed", "Rows of A picked by index", _f16(70, 40, 136, indexed=True))
    inputs = _f16(rows, 70, 136, indexed=True)
    yield gemm_case("indexed_groups", "Indices and groups", inputs, splits=3, gated_silu=True)


def _tiling_cases() -> Iterator[Case]:
    tilings = {f"for_{m}_rows": choose_tiling(m, 64, 1, HOPPER_SHARED_BYTES) for m in (16, 64, 65)}
    tilings |= {f"narrow_{m}": choose_tiling(m, 64, 1, HOPPER_SHARED_BYTES, True) for m in (16, 64)}
    tilings |= {"swizzle": replace(SQUARE, tile_n=32, swizzle=2, stages=2)}
    for name, tiling in tilings.items():
        about = f"Tile {tiling.tile_m}×{tiling.tile_n}, {tiling.stages} stages, swizzle {tiling.swizzle}"
        yield gemm_case(f"tiling_{name}", about, _f16(130, 136, 1100), tiling=tiling, splits=2, watched=True)


def cases() -> Iterator[Case]:
    yield from (*_value_cases("f16"), *_value_cases("bf16"), *_shape_cases(), *_tiling_cases())
    for capture in shipped_captures("lmdeploy_gemm"):
        name, operands = f"lmdeploy_{capture.name}", capture.format_of("a")
        yield capture.attach(gemm_case(name, "", capture.inputs, operands, **capture.params))
    for splits, out in ((1, "f16"), (4, "bf16"), (3, "f32")):
        about, inputs = "Every stage on sums with special values", partial(hard_partials, splits, out)
        yield epilogue_case(
            f"all_stages_{out}", about, inputs, out_dtype=out, alpha=-0.3, beta=0.9, gated_silu=True
        )
    for capture in shipped_captures("lmdeploy_epilogue"):
        name = f"lmdeploy_{capture.name.removeprefix('epilogue_')}"
        yield capture.attach(epilogue_case(name, "", capture.inputs, **capture.params))
