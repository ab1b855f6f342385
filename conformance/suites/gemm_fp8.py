"""Our block-scaled FP8 GEMM against the model `lmdeploy.gemm_fp8`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

from zeroulp.conformance.families.matmul.inputs.fp8 import (
    cancellation,
    ordinary,
    outliers,
    specials,
    subnormals,
    ties,
)
from zeroulp.conformance.inputs import DATA
from zeroulp.conformance.observe.cases import Case, Tensors, from_model
from zeroulp.conformance.observe.harness import DENSE, Harness, Placement
from zeroulp.conformance.suites.shipped_captures import ShippedCapture, shipped_captures
from zeroulp.device.kernels.gemm_fp8 import COSTS, GemmFp8Config, default_config, gemm_fp8, kernel_for
from zeroulp.simulator.formats import FORMATS
from zeroulp.simulator.layouts.tiles import wgmma_tile

V5 = GemmFp8Config()

# Where the operands, the scales and the output lie.
_STORAGE = {
    "dense": (DENSE, DENSE, DENSE),
    "padded": (Placement(16), Placement(4, column_major=True), Placement(8)),
    "awkward": (Placement(column_major=True, shift=1), Placement(3, shift=1), Placement(7, shift=1)),
}


def _launch(
    gpu: Harness, x: Tensors, *, config: GemmFp8Config, out_dtype: str, storage: tuple[Placement, ...]
) -> None:
    operands, scales, out = storage
    gemm_fp8(
        gpu.upload(x["a"], operands),
        gpu.upload(x["b"], operands),
        gpu.upload(x["scale_a"], scales),
        gpu.upload(x["scale_b"], scales),
        gpu.upload(x["offsets"]) if "offsets" in x else None,
        out=gpu.output("out", (len(x["a"]), x["b"].shape[-2]), FORMATS[out_dtype].dtype, out),
        config=config,
    )


def case(
    name: str,
    about: str,
    inputs: Callable[[], Tensors],
    out_dtype: str = "bf16",
    config: GemmFp8Config = V5,
    storage: str = "dense",
) -> Case:
    return Case(
        name=f"gemm_fp8/{name}_{out_dtype}",
        about=about,
        kernel=kernel_for(config, out_dtype),
        inputs=inputs,
        launch=partial(_launch, config=config, out_dtype=out_dtype, storage=_STORAGE[storage]),
        tile=wgmma_tile(
            config.tile_m, config.tile_n, config.batch_m, config.batch_n, config.pipe_m, config.pipe_n
        ),
        **from_model("lmdeploy.gemm_fp8", out_dtype=out_dtype),
    )


def _shape_cases() -> Iterator[Case]:
    shape: tuple[Any, int, int]
    for name, about, shape, storage in (
        ("aligned", "Whole tiles; the second spans two blocks of V", (128, 192, 512), "dense"),
        ("ragged", "Ragged M, N and K, with NaN in the padding of every row", (129, 203, 331), "padded"),
        (
            "unaligned",
            "Operands that TMA cannot read in place, and a misaligned output",
            (37, 101, 203),
            "awkward",
        ),
        ("one_row", "One row, across every way that a tile meets the blocks of V", (1, 577, 256), "dense"),
        ("one_column", "One column", (150, 1, 256), "dense"),
        ("deep_k", "Many laps of the ring in each tile", (16, 200, 4112), "dense"),
        ("groups", "Groups of 5, 0, 134, 3, 0, 17 and 0 rows", ((5, 0, 134, 3, 0, 17, 0), 104, 272), "dense"),
    ):
        for out_dtype in ("bf16", "f32"):
            yield case(name, about, partial(ordinary, *shape), out_dtype, storage=storage)
    for k in (1, 32, 127, 128, 129, 144):
        about = f"K = {k}, with both teams of one block at work"
        yield case(f"k{k}", about, partial(ordinary, 9, 400, k), "f32", replace(V5, max_blocks=1), "padded")
    rows = (0, 1, 2, 1) * 200
    yield case(
        "full_grid", "600 small groups, several for every block of the grid", partial(ordinary, rows, 24, 144)
    )


def _variant_cases() -> Iterator[Case]:
    # Three tiles each way leave a partner idle in every kind of cluster, and a band half empty.
    shapes: dict[str, tuple[Any, int, int]] = {
        "dense": (258, 200, 400),
        "grouped": ((0, 258, 7, 0, 19), 200, 272),
    }
    inputs = {kind: cache(partial(ordinary, *shape)) for kind, shape in shapes.items()}
    multicasts = {"none": (1, 1), "a": (2, 1), "b": (1, 2), "ab": (2, 2)}
    for kind, (shared, (a, b)), raster in product(shapes, multicasts.items(), ("row", "column")):
        config = replace(V5, multicast_a=a, multicast_b=b, raster=raster, swizzle=1, max_blocks=2 * a * b)
        about = f"{kind.capitalize()}, multicast of {shared}, {raster} raster; two clusters share the tiles"
        for out_dtype in ("bf16", "f32") if (kind, raster) == ("dense", "row") else ("bf16",):
            yield case(f"{kind}_multicast_{shared}_{raster}", about, inputs[kind], out_dtype, config)

    chosen = replace(default_config(4096, 4096, 4096, 8, 132), max_blocks=4)
    yield case("grouped_chosen", "The tiles chosen for 8 large groups", inputs["grouped"], config=chosen)

    one_team = replace(V5, teams=1, stages=3, max_blocks=2)
    tiles = {f"128x{n}": replace(one_team, tile_n=n) for n in (64, 96, 128, 160, 192)}
    tiles |= {f"64x{n}": replace(one_team, tile_m=64, tile_n=n) for n in (224, 256)}
    tiles |= {
        "64x128_two_teams": replace(V5, tile_m=64, tile_n=128, max_blocks=2),
        "128x96_two_stages": replace(V5, stages=2, max_blocks=2),
        "128x96_six_stages": replace(V5, stages=6, max_blocks=2),
        "256x96_iter_m": replace(one_team, tile_m=256),
        "256x64_pipe_m": replace(one_team, tile_m=256, tile_n=64, pipe_m=2),
        "256x64_batch_m": replace(one_team, tile_m=256, tile_n=64, batch_m=2),
        "128x192_pipe_n": replace(one_team, tile_n=192, pipe_n=2, multicast_b=2),
        "128x128_batch_n": replace(one_team, tile_n=128, batch_n=2),
        "256x128_rolling": replace(one_team, tile_m=256, tile_n=128, in_flight=1),
    }
    tiles |= {f"{config.tile_m}x{config.tile_n}_chosen": config for config in COSTS}
    wide = cache(partial(ordinary, 140, 456, 400))  # columns 224 to 447 span three blocks of V
    for name, config in tiles.items():
        yield case(f"tile_{name}", f"Tile {name.replace('_', ' ')}", wide, config=config)


def _rolling_cases() -> Iterator[Case]:
    """Each of the loops that the launcher chooses among, at the edges of K and of groups."""
    chosen = {f"{config.tile_m}x{config.tile_n}": config for config in COSTS}
    shape: tuple[Any, int, int]
    for tile in ("128x256", "128x192", "128x128", "64x32"):
        config = replace(chosen[tile], max_blocks=2)
        for name, about, shape, out_dtype, storage in (
            ("one_block", "One block of K, and fewer rows than a tile has", (9, 600, 16), "bf16", "padded"),
            (
                "odd_blocks",
                "An odd count of blocks, past a lap of the ring",
                (70, 267, 2065),
                "f32",
                "padded",
            ),
            ("groups", "Groups that leave a warpgroup idle", ((5, 0, 134, 3, 70), 264, 256), "bf16", "dense"),
        ):
            yield case(f"rolling_{tile}_{name}", about, partial(ordinary, *shape), out_dtype, config, storage)
    for inputs in (subnormals, specials):
        about = (inputs.__doc__ or "").rstrip(".")
        yield case(f"rolling_{inputs.__name__}", about, inputs, "f32", chosen["64x32"])


def _value_cases() -> Iterator[Case]:
    for inputs in (outliers, cancellation, ties, subnormals, specials):
        for out_dtype in ("bf16", "f32"):
            yield case(inputs.__name__, (inputs.__doc__ or "").rstrip("."), inputs, out_dtype)


def _captured_cases() -> Iterator[Case]:
    about = "Weights and activations of GPT-2's h.5.mlp.c_fc"
    for out_dtype in ("bf16", "f32"):
        yield case("gpt2", about, ShippedCapture(DATA / "gpt2_layer.safetensors").inputs, out_dtype)
    for capture in shipped_captures("lmdeploy_gemm_fp8"):
        yield capture.attach(case(f"lmdeploy_{capture.name.removeprefix('fp8_')}", "", capture.inputs))


def cases() -> list[Case]:
    return [*_shape_cases(), *_value_cases(), *_captured_cases(), *_variant_cases(), *_rolling_cases()]
