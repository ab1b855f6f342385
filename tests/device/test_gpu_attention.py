"""Decode attention and the cache writer on a real Hopper GPU. Skipped elsewhere."""

import random
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.conformance.planted.edits import Fault
from zeroulp.conformance.planted.planting import EditedKernel
from zeroulp.conformance.suites import attention as suite
from zeroulp.conformance.suites.shipped_captures import ShippedCapture
from zeroulp.device import LaunchError, PagedCache, append_kv, decode_attention
from zeroulp.device.compiler import Kernel
from zeroulp.device.kernels import attention as attention_launcher
from zeroulp.device.kernels.attention import Method, methods_for
from zeroulp.device.runtime import launch
from zeroulp.simulator.formats import FORMATS

pytestmark = pytest.mark.usefixtures("cupy")
CAPTURES = Path(__file__).parents[1] / "data" / "captures"
SHAPES = [
    (dtype, code or dtype, size, heads)
    for dtype, code, size, heads in product(
        ("f16", "bf16"), (None, *suite.CODE_FORMATS), (64, 128, 192), (1, 2, 3, 4)
    )
]
BUILDS = {method: [shape for shape in SHAPES if method in methods_for(*shape)] for method in get_args(Method)}


def wild(x, fmt, draws, special):
    """Values, scales and zeros from the subnormals up, whose products stay finite unless some are special."""

    def redrawn(name, array):
        values = draws.floats(
            array.shape, draws.integers((), -fmt.bias, -8).item(), -4 if "scale" in name else 2, fmt
        )
        return draws.sprinkle(values, special_values(fmt), max(array.size // 3, 1)) if special else values

    return x | {name: redrawn(name, array) for name, array in x.items() if array.dtype == fmt.dtype}


@pytest.mark.parametrize("seed", range(300))
@pytest.mark.parametrize("method", BUILDS)
def test_random_attention(method, seed, live):
    build, draw = random.Random(seed % 60), random.Random(seed)  # five problems for each compiled kernel
    dtype, kv_format, size, heads = build.choice(BUILDS[method])
    options = {
        "fused_sum": build.random() < 0.5,
        "out_dtype": build.choice([dtype, "f32"]),
        "stages": build.randint(1, 8),
        "method": method,
    }
    lengths = (
        *(draw.choice([0, 1, 64, draw.randint(1, 600)]) for _ in range(draw.randint(0, 3))),
        draw.randint(1, 3000),
    )
    kv_heads = draw.randint(1, 2)
    x = suite.ordinary(dtype, kv_format, size, lengths, (kv_heads * heads * draw.randint(1, 2), kv_heads))
    if seed >= 180:
        x = wild(x, FORMATS[dtype], Draws(seed), special=seed >= 240)
    options |= {
        "splits": draw.choice([1, 2, 7, 32, 40, 128]),
        "window": draw.choice([0, 0, draw.randint(1, 900)]),
    }
    case = suite.case(
        "random",
        "",
        lambda: x,
        dtype,
        size,
        heads,
        page_tokens=draw.choice([64, 128]),
        kv_format=kv_format,
        **options,
    )
    assert (result := live(case)).status == "exact", (result.message, result.first[:2])


@pytest.mark.parametrize(
    "path", sorted(CAPTURES.glob("lmdeploy_decode_attention/*")), ids=lambda path: path.stem
)
def test_our_kernel_gives_the_captured_bits(path, live):
    assert (result := live(suite.captured_case(ShippedCapture(path)))).status == "exact", result.first[:2]


@pytest.mark.parametrize("path", sorted(CAPTURES.glob("lmdeploy_quantize_kv/*")), ids=lambda path: path.stem)
def test_our_writer_gives_the_captured_bits(path, live):
    capture = ShippedCapture(path)
    (tokens, _, size), kv_format = capture.shape_of("x"), capture.params["kv_format"]
    logical = {
        name.replace("out", side): x[:: 1 if side == "k" else -1]
        for side in "kv"
        for name, x in capture.outputs().items()
    }
    captured = suite.paged(logical, kv_format, (tokens,), 64, 0)
    del captured["page_table"]
    case = suite.append_case("captured", capture.inputs, capture.format_of("x"), kv_format, size, (tokens,))
    assert (result := live(replace(case, captured=lambda: captured))).status == "exact", result.first[:2]


def test_e4m3_without_its_conversion_instruction(monkeypatch, live):
    """As on GPUs before Ada, with plain loads as on those before Ampere."""

    def kernel(*arguments, build=attention_launcher.attention_kernel):
        return replace(build(*arguments), defines=(*build(*arguments).defines, ("CFG_SOFTWARE_FP8", 1)))

    monkeypatch.setattr(attention_launcher, "attention_kernel", kernel)
    x = suite.ordinary("f16", "e4m3", 64, (200, 9))
    x["k"].view(np.uint8)[-1, 0, 0] = 0xFF
    assert live(suite.case("software", "", lambda: x, stages=1, kv_format="e4m3")).status == "exact"


class EveryProduct(Kernel):
    """Each f16 meets each factor in some block. Beside a product that is not finite, a pair must hold NaN."""

    @property
    def sources(self):
        return Kernel("attention_mma.cuh", "").sources | {
            self.file: """
            #include "attention_mma.cuh"
            extern "C" __global__ void every_product(u64* counts, u32 stride) {
              auto pair = [](u32 low, u32 more) { return low & 0xFFFF | low + more << 16; };
              const u32 factor = pair(blockIdx.x + threadIdx.x % 4 * 2 * (stride - 1), stride - 1);
              u64 agreeing = 0;
              for (u32 first = 4 * threadIdx.x; first < 65536; first += 128) {
                const u32 a = pair(first * stride, stride), b = pair((first + 2) * stride, stride);
                const float4 got = times_diagonal(a, b, factor & diagonal(), 0x3C003C00 & diagonal());
                auto agree = [&](u32 given, float low, float high) {
                  const float x = low_of(mul_pair(given, factor)), y = high_of(mul_pair(given, factor));
                  const u32 spoilt = __ballot_sync(~0u, !isfinite(x) || !isfinite(y)) >> threadIdx.x / 4 * 4;
                  return spoilt & 15 ? isnan(low) || isnan(high) : low == x && high == y;
                };
                agreeing += 2 * agree(a, got.x, got.y) + 2 * agree(b, got.z, got.w);
              }
              atomicAdd(counts, agreeing);
            }"""
        }


@pytest.mark.parametrize("stride", [1, 40503], ids=["like_neighbours", "unlike_neighbours"])
def test_the_tensor_cores_multiply_all_pairs_of_f16_as_the_cuda_cores_do(stride, cupy):
    defines = attention_launcher.attention_kernel("f16", "u8", 64, 1, 2, True, True, "mma").defines
    counts = cupy.zeros(1, np.uint64)
    launch(
        EveryProduct("every_product.cu", "every_product", defines), (65536,), 32, (counts, np.uint32(stride))
    )
    assert counts.get()[0] == 2**32


@pytest.mark.parametrize(
    ("name", "guard", "without"),
    [
        ("not_finite", "nan_if_seen != 0.0f", "false"),
        ("not_finite", "!(fabsf(x) >= 0x1p-100f)", "fabsf(x) < 0x1p-100f"),
        ("minus_zero", "!(fabsf(x) >= 0x1p-100f)", "isnan(x)"),
    ],
)
def test_the_suite_needs_each_reason_to_doubt_the_tensor_cores(name, guard, without, live, monkeypatch):
    (case,) = (case for case in suite.cases() if case.name == f"attention/{name}")
    fault = Fault("unguarded", None, "", "decode_attention.cu", {guard: without})
    assert live(case).status == "exact"
    edited = EditedKernel(**asdict(case.kernel), fault=fault)
    monkeypatch.setattr(attention_launcher, "attention_kernel", lambda *_: edited)
    assert live(case).status == "differs"


def test_pages_past_4_gib(cupy):
    x, pages = suite.ordinary("f16", "f16", 128, (100,)), 2**18 + 9
    k, v = cupy.empty((2, pages, 1, 64, 256), np.uint8)
    cache = PagedCache(k=k, v=v, page_table=cupy.asarray([[pages - 1, pages - 5]], np.int32), kv_format="f16")
    k[:9], v[:9] = 0xFF, 0xFF  # where 32-bit offsets would land
    append_kv(cache, cupy.asarray(x["k"]), cupy.asarray(x["v"]), [0] * 100, range(100))
    assert (k[:9] == 0xFF).all()
    zeroulp.assert_exact(
        decode_attention(cupy.asarray(x["q"]), cache, [100], splits=2),
        "lmdeploy.decode_attention",
        **x,
        splits=2,
    )


@pytest.mark.parametrize("size", [128, 192])
@pytest.mark.parametrize("kv_format", suite.CODE_FORMATS)
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_appending(dtype, kv_format, size, live):
    case = suite.append_case(
        "wide", partial(suite.hard_rows, dtype, size, 300), dtype, kv_format, size, (130, 0, 170)
    )
    assert (result := live(case)).status == "exact", (result.message, result.first[:2])


def test_bad_input_is_refused_before_any_launch(cupy, upload):
    x = suite.ordinary("f16", "u8", 64, (3, 70), (4, 2))
    cache, q = PagedCache(**upload(suite.paged(x, "u8", (3, 70), 64)), kv_format="u8"), cupy.asarray(x["q"])
    for arguments, message in (
        ((cupy.zeros((2, 3, 64), np.float16), cache, [3, 70]), "multiple of 2 heads"),
        ((q, cache, [65, 70]), "page_table holds -1"),
        ((q, cache, [3, 999]), "lengths holds 999"),
        ((q, replace(cache, kv_format="u4"), [3, 70]), "cache.k has shape"),
    ):
        with pytest.raises(LaunchError, match=message):
            decode_attention(*arguments)
    with pytest.raises(
        LaunchError, match=r"u8 K and V, D = 64 .* method is 'tables', but must be one of \('simt', 'mma'\)"
    ):
        decode_attention(q, cache, [3, 70], method="tables")
    with pytest.raises(LaunchError, match="three arrays"):
        decode_attention(q, cache, [3, 70], splits=2, partials=())
    tokens = cupy.zeros((2, 2, 64), np.float16)
    for positions, message in (
        ([5, 5], "one slot"),
        ([0, 2**63 - 1], "positions holds"),
        ([0, 64], "holds -1"),
    ):
        with pytest.raises(LaunchError, match=message):
            append_kv(cache, tokens, tokens, [0, 0], positions)


def test_pages_before_the_window_may_be_gone(cupy, upload):
    x = suite.ordinary("f16", "f16", 64, (200,))
    arrays = suite.paged(x, "f16", (200,), 64)
    arrays["page_table"][0, :2] = -1
    got = decode_attention(
        cupy.asarray(x["q"]), PagedCache(**upload(arrays), kv_format="f16"), [200], window=72
    )
    zeroulp.assert_exact(got, "lmdeploy.decode_attention", **x, window=72)
