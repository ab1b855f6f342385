"""The soak's random problems. A function's keyword arguments decide which kernel is compiled."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from zeroulp import device
from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.conformance.observe.cases import Tensors
from zeroulp.conformance.observe.host import all_to_cupy, from_numpy
from zeroulp.conformance.suites import attention as attention_suite
from zeroulp.conformance.suites.gemm_fp8 import V5
from zeroulp.conformance.suites.quantize_mx import FORMS, NVFP4, stored_outputs
from zeroulp.device.kernels.gemm_fp8 import COSTS
from zeroulp.device.kernels.gemm_int8 import LARGE, SMALL
from zeroulp.simulator.formats import FORMATS, Array, bits, round_to
from zeroulp.simulator.matrices import ceil_div
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import Oracle


class Trial(NamedTuple):
    about: str
    launch: Callable[[], dict[str, Any]]
    predict: Callable[[Oracle], Tensors]


@cache
def _pool(name: str, wild: bool) -> Array:
    """Bell-shaped values; or wild ones, from all over the format's range, with a few special values."""
    draws, fmt, shape = Draws((name, wild)), FORMATS[name], (1 << 16,)
    if wild:
        return draws.sprinkle(draws.floats(shape, -fmt.bias, fmt.bias // 2, fmt), special_values(fmt), 4000)
    return round_to(draws.fine_bell(shape) * (64 if name == "e4m3" else 1), fmt)


def _values(draw: Generator, name: str, *shape: int) -> Array:
    pool = _pool(name, draw.random() < 0.1)
    return bits(pool).take(draw.integers(len(pool), size=shape, dtype=np.uint16)).view(pool.dtype)


def _size(draw: Generator, most: int) -> int:
    """Now and then tiny, and as often a multiple of 128 as ragged."""
    size = int(draw.integers(1, (min(most, 70) if draw.random() < 0.15 else most) + 1))
    return size + -size % 128 if size > 70 and draw.random() < 0.5 else size


def _shape(draw: Generator, most: int = 8192) -> tuple[int, int, int]:
    deep = draw.random() < 0.1
    return _size(draw, most >> 2 * deep), _size(draw, most >> 2 * deep), _size(draw, 8192 if deep else 640)


def _offsets(draw: Generator, m: int) -> Array:
    """Of up to eight uneven groups, some of them empty."""
    cuts = draw.choice([0, m, *draw.integers(0, m + 1, 8)], draw.integers(0, 8))
    return np.array([0, *sorted(cuts), m], np.int32)


def _trial(
    launcher: Callable[..., Any], model: str, x: Tensors, params: dict[str, Any], **tuning: Any
) -> Trial:
    problem = get_model(model).bind(x, params)

    def launch() -> dict[str, Any]:
        got = launcher(**all_to_cupy(x), **params, **tuning)
        return dict(zip(problem.model.outputs, got if isinstance(got, tuple) else [got], strict=True))

    shapes = {name: array.shape for name, array in x.items()}
    return Trial(f"{shapes} {params | tuning}", launch, problem.predict)


def fp8(draw: Generator, *, grouped: bool, out_dtype: str, config: device.GemmFp8Config | None) -> Trial:
    m, n, k = _shape(draw)
    x = {"offsets": _offsets(draw, m)} if grouped else {}
    groups, blocks = [len(x["offsets"]) - 1] if grouped else [], ceil_div(k, 128)
    x |= {"a": _values(draw, "e4m3", m, k), "b": _values(draw, "e4m3", *groups, n, k)}
    x["scale_a"] = _values(draw, "f32", m, blocks)
    x["scale_b"] = _values(draw, "f32", *groups, ceil_div(n, 128), blocks)
    config = config and replace(config, swizzle=int(draw.integers(6)))
    return _trial(device.gemm_fp8, "lmdeploy.gemm_fp8", x, {"out_dtype": out_dtype}, config=config)


def _stages(draw: Generator, m: int, n: int, out_dtype: str) -> tuple[dict[str, Array], dict[str, Any]]:
    """The tensors and parameters of an epilogue. Stages that the oracle does on the CPU stay small."""
    x, params = {}, {"out_dtype": out_dtype, "alpha": float(draw.choice([1, draw.uniform(-2, 2)]))}
    if draw.random() < 0.3:
        x["scale_bias"] = _values(draw, "f32", m, 2)
    if m * n < 1 << 21 and draw.random() < 0.5:
        x["c"], params["beta"] = _values(draw, out_dtype, m, n), draw.uniform(-2, 2)
    return x, params | {"gated_silu": m * n < 1 << 21 and n % 2 == 0 and draw.random() < 0.5}


def split_k(draw: Generator, *, operands: str, out_dtype: str, tile_k: int, k_groups: int) -> Trial:
    m, n, k = _shape(draw, 6144)
    x, params = _stages(draw, m, n, out_dtype)
    if draw.random() < 0.3:
        x["offsets"] = _offsets(draw, m)
    if draw.random() < 0.2:
        x["indices"] = draw.integers(m, size=m, dtype=np.int32)
    groups = [len(x["offsets"]) - 1] if "offsets" in x else []
    x |= {"a": _values(draw, operands, m, k), "b": _values(draw, operands, *groups, n, k)}
    params |= {"tile_k": tile_k, "k_groups": k_groups, "splits": int(draw.integers(1, 9))}
    return _trial(device.gemm_split_k, "lmdeploy.gemm", x, params)


def epilogue(draw: Generator, *, out_dtype: str) -> Trial:
    m, n = _size(draw, 1024), _size(draw, 1024)
    x, params = _stages(draw, m, n, out_dtype)
    x["partials"] = _values(draw, "f32", draw.integers(1, 5), m, n)
    return _trial(device.epilogue, "lmdeploy.epilogue", x, params)


def int8(draw: Generator, *, tiling: Any, variant: str, out_dtype: str) -> Trial:
    batch = [draw.integers(1, 4)] if draw.random() < 0.2 else []
    m, n, k = _shape(draw, 4096 if batch else 8192)
    x = {
        "a": draw.integers(-128, 128, (*batch, m, k), np.int8),
        "b": draw.integers(-128, 128, (n, k), np.int8),
    }
    x |= {"scale_a": _values(draw, "f32", *batch, m, 1) / 256, "scale_b": _values(draw, "f32", n, 1) / 256}
    if draw.random() < 0.5:
        x["bias"] = _values(draw, out_dtype, n)
    params = {"variant": variant, "out_dtype": out_dtype}
    return _trial(device.gemm_int8, "sglang.gemm_int8", x, params, tiling=tiling)


def quantiser(draw: Generator, *, dtype: str, block_rows: int) -> Trial:
    x = {"x": _values(draw, dtype, _size(draw, 1024), _size(draw, 2048))}
    return _trial(device.quantize_fp8, "lmdeploy.quantize_fp8", x, {"block": (block_rows, 128)})


def mx_quantiser(draw: Generator, *, dtype: str, recipe: str, out_dtype: str) -> Trial:
    m, n, form = _size(draw, 1024), _size(draw, 2048), {"recipe": recipe, "out_dtype": out_dtype}
    x = {"x": _values(draw, dtype, m, n + n % 2 if out_dtype == "e2m1" else n)}
    if recipe == NVFP4 and draw.random() < 0.8:
        x["tensor_scale"] = abs(_values(draw, "f32", 1)) / 256

    def launch() -> dict[str, Any]:
        codes, scales = device.quantize_mx(**all_to_cupy(x), recipe=recipe, out_dtype=out_dtype)
        return {"out": codes.view(np.uint8), "out_scale": scales.view(np.uint8)}

    return Trial(f"{x['x'].shape} {form}", launch, partial(stored_outputs, x, **form))


def _lengths(draw: Generator, most: int) -> list[int]:
    return [_size(draw, most) for _ in range(draw.integers(1, 5))]


def attention(
    draw: Generator, *, dtype: str, kv_format: str, size: int, group: int, tuning: Any = None, **fixed: Any
) -> Trial:
    lengths, kv_heads = _lengths(draw, 800), int(draw.integers(1, 4))
    x = {name: _values(draw, dtype, sum(lengths), kv_heads, size) for name in "kv"}
    x |= {"q": _values(draw, dtype, len(lengths), kv_heads * group, size), "lengths": np.int32(lengths)}
    x = attention_suite.quantised(x, kv_format)
    pages = attention_suite.paged(x, kv_format, lengths, int(draw.choice([64, 128])))
    params = fixed | {
        "splits": int(draw.choice([1, 2, 7, 40])),
        "window": int(draw.choice([0, _size(draw, 600)])),
    }

    def launch() -> dict[str, Any]:
        cache = device.PagedCache(**all_to_cupy(pages), kv_format=kv_format)
        return {
            "out": device.decode_attention(
                from_numpy(x["q"], "cupy"), cache, lengths, **params, **tuning or {}
            )
        }

    problem = get_model("lmdeploy.decode_attention").bind(x, params | {"kv_format": kv_format})
    return Trial(f"lengths {lengths}, {kv_heads} KV heads, {params}", launch, problem.predict)


def append_kv(draw: Generator, *, dtype: str, kv_format: str, size: int) -> Trial:
    lengths, heads = _lengths(draw, 400), draw.integers(1, 5)
    x = {name: _values(draw, dtype, sum(lengths), heads, size) for name in "kv"}
    want = attention_suite.paged(attention_suite.quantised(x, kv_format), kv_format, lengths, 64, 0)
    table = {"page_table": want.pop("page_table")}

    def launch() -> dict[str, Any]:
        pages = all_to_cupy({name: np.zeros_like(array) for name, array in want.items()})
        places = np.repeat(np.arange(len(lengths)), lengths), np.concatenate([*map(np.arange, lengths)])
        cache = device.PagedCache(**pages, **all_to_cupy(table), kv_format=kv_format)
        device.append_kv(cache, *all_to_cupy(x).values(), *places)
        return pages

    return Trial(f"lengths {lengths}, {heads} heads", launch, lambda oracle: want)


def _fp8_builds(grouped: bool) -> list[partial[Trial]]:
    """No configuration means the one that the launcher picks for each shape."""
    configs = [
        None,
        None,
        V5,
        replace(V5, multicast_a=2, raster="row"),
        replace(V5, multicast_a=2, multicast_b=2),
        *COSTS,
    ]
    formats = ["bf16", "f32", "bf16", "f32", "bf16", *["bf16"] * len(COSTS)]
    return [
        partial(fp8, grouped=grouped, out_dtype=out, config=config)
        for config, out in zip(configs, formats, strict=True)
    ]


def _int8_builds(*tilings: Any) -> list[partial[Trial]]:
    epilogues = ("visitor", "bf16"), ("sm90", "f16"), ("visitor", "f32")
    return [
        partial(int8, tiling=tiling, variant=variant, out_dtype=out)
        for tiling, (variant, out) in product(tilings, epilogues)
    ]


_CACHES = [
    {"dtype": dtype, "kv_format": code or dtype, "size": (64, 128, 192)[index % 3]}
    for index, (dtype, code) in enumerate(product(("f16", "bf16"), (None, *attention_suite.CODE_FORMATS)))
]
_CUTS = [("f16", "f16", 64, 1), ("bf16", "bf16", 64, 1), ("f16", "f32", 128, 2), ("bf16", "f32", 32, 1)]
_CUTS += [("f16", "f16", 256, 4), ("bf16", "bf16", 128, 2)]

KERNELS: dict[str, tuple[float, list[partial[Trial]]]] = {
    "gemm_fp8, dense": (0.3, _fp8_builds(grouped=False)),
    "gemm_fp8, grouped": (0.2, _fp8_builds(grouped=True)),
    "gemm_split_k": (
        0.2,
        [partial(split_k, operands=x, out_dtype=out, tile_k=k, k_groups=g) for x, out, k, g in _CUTS],
    ),
    "gemm_int8, wgmma": (0.15, _int8_builds("wgmma")),
    "gemm_int8, mma": (0.15, _int8_builds(LARGE, SMALL)),
    "epilogue": (2e-3, [partial(epilogue, out_dtype=out) for out in ("f16", "bf16", "f32")]),
    "quantize_fp8": (
        3e-3,
        [partial(quantiser, dtype=x, block_rows=rows) for x, rows in product(("f16", "bf16"), (1, 128))],
    ),
    "quantize_mx": (
        5e-3,
        [
            partial(mx_quantiser, dtype=x, recipe=recipe, out_dtype=out)
            for x, (recipe, out) in product(("f16", "bf16"), FORMS)
        ],
    ),
    "decode_attention": (
        2e-4,
        [
            partial(
                attention, **cache, group=1 + i % 4, fused_sum=i % 3 > 0, out_dtype="f32" if i % 2 else None
            )
            for i, cache in enumerate(_CACHES)
        ]
        + [
            partial(
                attention,
                dtype="f16",
                kv_format=code,
                size=128,
                group=4,
                out_dtype="f32",
                tuning={"heads_per_block": 4},
            )
            for code in attention_suite.CODE_FORMATS
        ],
    ),
    "append_kv": (2e-3, [partial(append_kv, **cache) for cache in _CACHES]),
}
"""Each kernel's share of the outputs, and its builds."""
