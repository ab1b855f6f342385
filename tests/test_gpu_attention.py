"""Decode attention and the cache writer on a real Hopper GPU. Skipped elsewhere."""

import random
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from zeroulp.conformance.stored import Stored
from zeroulp.conformance.suites import attention as suite
from zeroulp.device import LaunchError, PagedCache, decode_attention

pytestmark = pytest.mark.usefixtures("cupy")
CAPTURES = Path(__file__).parent / "data" / "captures"


@pytest.mark.parametrize("seed", range(300))
def test_random_attention(seed, live):
    build, draw = random.Random(seed % 60), random.Random(seed)  # five problems for each compiled kernel
    dtype, size, heads = build.choice(["f16", "bf16"]), build.choice([64, 128, 192]), build.randint(1, 4)
    kv_format = (dtype, *suite.CODE_FORMATS)[seed % 5]
    options = {
        "fused_sum": build.random() < 0.5,
        "out_dtype": build.choice([dtype, "f32"]),
        "stages": build.randint(1, 4),
    }
    lengths = (
        *(draw.choice([0, 1, 64, draw.randint(1, 600)]) for _ in range(draw.randint(0, 3))),
        draw.randint(1, 3000),
    )
    kv_heads = draw.randint(1, 2)
    inputs = partial(
        suite.ordinary, dtype, kv_format, size, lengths, (kv_heads * heads * draw.randint(1, 2), kv_heads)
    )
    options |= {
        "splits": draw.choice([1, 2, 7, 32, 40, 128]),
        "window": draw.choice([0, 0, draw.randint(1, 900)]),
    }
    case = suite.case(
        "random",
        "",
        inputs,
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
    stored = Stored(path)
    dtype, size = stored.format_of("q"), stored.inputs()["q"].shape[2]
    case = suite.case("captured", "", stored.inputs, dtype, size, 1, out_dtype=dtype, **stored.params)
    assert (result := live(replace(case, captured=stored.outputs))).status == "exact", result.first[:2]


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
        ((q, cache, [3, 999]), "999 tokens"),
        ((q, replace(cache, kv_format="u4"), [3, 70]), "cache.k has shape"),
    ):
        with pytest.raises(LaunchError, match=message):
            decode_attention(*arguments)
