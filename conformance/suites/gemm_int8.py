"""Our int8 GEMM, with each of its visitors, against the model `sglang.gemm_int8`."""

from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import partial
from itertools import product
from typing import Any, Literal

from zeroulp.conformance.families.matmul.inputs.int8 import TENSORS, large_sums, ordinary, special_scales
from zeroulp.conformance.observe.cases import Case, Tensors, from_model
from zeroulp.conformance.observe.harness import DENSE, Harness, Placement
from zeroulp.conformance.suites.shipped_captures import shipped_captures
from zeroulp.device.kernels.gemm_int8 import LARGE, MEDIUM, SMALL, gemm_int8, kernel_for
from zeroulp.device.kernels.tiling import Tiling
from zeroulp.simulator.formats import FORMATS
from zeroulp.simulator.layouts.tiles import mma_tile, wgmma_tile


def _launch(
    gpu: Harness, x: Tensors, *, tiling: Any, storage: Placement, variant: str, out_dtype: str
) -> None:
    batch = {len(array) for name, array in x.items() if array.ndim > (1 if name == "bias" else 2)}
    out = gpu.output("out", (*batch, x["a"].shape[-2], x["b"].shape[-2]), FORMATS[out_dtype].dtype, storage)
    arrays = {name: gpu.upload(array, storage) for name, array in x.items()}
    gemm_int8(**arrays, variant=variant, out=out, tiling=tiling)  # type: ignore[arg-type]


def case(
    name: str,
    about: str,
    inputs: Callable[[], Tensors],
    out_dtype: str = "bf16",
    variant: str = "visitor",
    tiling: Tiling | Literal["wgmma"] = SMALL,
    storage: Placement = DENSE,
) -> Case:
    return Case(
        name=f"gemm_int8/{name}",
        about=about,
        kernel=kernel_for(tiling, variant, out_dtype),
        inputs=inputs,
        launch=partial(_launch, tiling=tiling, storage=storage, variant=variant, out_dtype=out_dtype),
        tile=mma_tile(*astuple(tiling)[:4]) if isinstance(tiling, Tiling) else wgmma_tile(128, 256),
        **from_model("sglang.gemm_int8", out_dtype=out_dtype, variant=variant),
    )


def _ordinary(*sizes: Any) -> Callable[[], Tensors]:
    return partial(ordinary, *sizes)


def cases() -> Iterator[Case]:
    about, misaligned = "Ragged M, N and K, with a bias", Placement(7, shift=1)
    for variant, out in product(("visitor", "sm90"), ("f16", "bf16", "f32")):
        yield case(
            f"{variant}_{out}", about, _ordinary(35, 75, 203, out), out, variant, storage=Placement(16)
        )
    for variant, hard in product(("visitor", "sm90"), (large_sums, special_scales)):
        yield case(f"{variant}_{hard.__name__}", (hard.__doc__ or "").rstrip("."), hard, "f32", variant)
    yield case("one_element", "M = N = K = 1", _ordinary(1, 1, 1, "bf16"))
    yield case("unaligned", "Misaligned rows everywhere", _ordinary(9, 31, 77, "bf16"), storage=misaligned)
    batched, shared_b = (
        _ordinary(9, 70, 144, "bf16", TENSORS),
        _ordinary(9, 70, 144, "bf16", ("a", "scale_a")),
    )
    yield case("batched", "A batch axis on every tensor", batched, storage=Placement(32))
    yield case("batched_shared_b", "One B for the whole batch", shared_b)

    several_tiles, narrow = _ordinary(130, 264, 700), Tiling(tile_n=32, swizzle=2, stages=2)
    for name, tiling in {"large": LARGE, "medium": MEDIUM, "swizzle": narrow}.items():
        about = f"Tile {tiling.tile_m}×{tiling.tile_n}, {tiling.stages} stages, swizzle {tiling.swizzle}"
        yield case(f"tiling_{name}", about, several_tiles, tiling=tiling)
    for name, about, inputs, out, variant, storage in (
        ("ragged", "several tiles", several_tiles, "bf16", "visitor", DENSE),
        ("unaligned", "misaligned rows", _ordinary(35, 75, 203, "f16"), "f16", "sm90", misaligned),
        ("batched", "a batch with one B", shared_b, "bf16", "visitor", DENSE),
        ("large_sums", "sums past 2^24", large_sums, "f32", "sm90", DENSE),
    ):
        yield case(f"wgmma_{name}", f"The wgmma kernel: {about}", inputs, out, variant, "wgmma", storage)
    for capture in shipped_captures("sglang_gemm_int8"):
        yield capture.attach(
            case(f"sglang_{capture.name.removeprefix('int8_')}", "", capture.inputs, **capture.params)
        )
