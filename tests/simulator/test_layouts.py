import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from zeroulp.conformance.families.matmul.inputs.fp8 import ordinary
from zeroulp.conformance.suites.layouts import GMMAS
from zeroulp.simulator import (
    Descriptor,
    InputError,
    Layout,
    ScaledGmma,
    gemm,
    swizzle,
    v5_schedule,
    wgmma_accumulator,
)


@pytest.mark.parametrize(
    "layout",
    [
        *map(wgmma_accumulator, range(64, 257, 32)),
        *(swizzle(width, 24) for width in (32, 64, 128)),
        GMMAS["pipe_m_batch_n"].accumulator,
    ],
    ids=lambda layout: layout.name,
)
def test_inverse_undoes_a_layout(layout):
    np.testing.assert_array_equal(
        layout.inverse(*layout.table()), np.indices([size for _, size in layout.source])
    )
    assert layout.inverse.inverse == layout


def test_known_places():
    assert wgmma_accumulator(128)(1, 6, 7) == (25, 13)
    assert wgmma_accumulator(128).inverse(25, 13) == (1, 6, 7)
    assert [swizzle(width)(5, 1) for width in (32, 64, 128)] == [
        (5 * 32 + 17,),
        (5 * 64 + 33,),
        (5 * 128 + 81,),
    ]
    assert Descriptor(0x400, 128, 1024).bits == 0x40 | 64 << 32 | 1 << 62


def test_layouts_refuse_what_is_outside_them():
    with pytest.raises(InputError, match="lane"):
        wgmma_accumulator(64)(0, 32, 0)
    with pytest.raises(InputError, match="one-to-one"):
        Layout("half", (("i", 4),), (("j", 4),), lambda i: (i // 2,)).inverse(0)
    with pytest.raises(InputError, match="multiple of 16"):
        Descriptor(8, 128, 1024)


@pytest.mark.parametrize("width", [32, 64, 128])
def test_descriptor_steps_read_the_swizzled_tile(width):
    for byte in range(0, width, 32):
        stepped = Descriptor.from_bits(Descriptor(0, width, 8 * width).plus(byte).bits)
        np.testing.assert_array_equal(
            stepped.addresses(64), swizzle(width, 64).table()[0][:, byte : byte + 32]
        )


def test_the_widest_atom_is_chosen():
    assert [ScaledGmma(tile_n=n).op_n for n in (96, 192, 288, 320, 384, 448, 512)] == [
        96,
        192,
        96,
        160,
        192,
        224,
        256,
    ]
    gmma = ScaledGmma(256, 768, 128, batch_m=2, pipe_n=2)
    assert gmma.accum_shape == (2, 2, 1, 2, 2, 1, 96)
    assert gmma.frag_u_shape == (2, 1, 2, 2)
    with pytest.raises(InputError, match="multiple of one of"):
        ScaledGmma(tile_n=96, pipe_n=2)


def test_tiles_that_straddle_blocks_of_v():
    strips = [ScaledGmma().frag_v_of_strips(96 * tile).tolist() for tile in range(4)]
    assert strips == [[0, 0, 0], [0, 1, 1], [0, 0, 1], [0, 0, 0]]
    assert ScaledGmma(tile_n=224).frag_v_of_strips(224).tolist() == [0, 1, 1, 1, 1, 2, 2]
    assert [ScaledGmma(tile_n=n).frag_v_size for n in (96, 192, 224, 256)] == [2, 2, 3, 2]


@pytest.mark.parametrize("gmma", GMMAS.values(), ids=GMMAS)
def test_a_walked_tile_equals_the_whole_matrix_model(gmma, same_bits):
    x = ordinary(gmma.tile_m, 4 * gmma.tile_n, 256)
    want = gemm(**x, scaling="block", promote_every=gmma.tile_k, ftz=True)
    u, v = (x[name].repeat(128 // gmma.tile_k, axis=1) for name in ("scale_a", "scale_b"))
    for first in range(0, 4 * gmma.tile_n, gmma.tile_n):
        columns = slice(first, first + gmma.tile_n)
        frag_v = v.take(first // 128 + np.arange(gmma.frag_v_size), axis=0, mode="clip")
        registers = gmma.walk(x["a"], x["b"][columns], u, frag_v, first)
        same_bits(registers[gmma.accumulator.inverse.table()], want[:, columns])


def test_the_schedule_is_that_of_lmdeploys_kernel():
    measured = np.load(Path(__file__).parents[1] / "data" / "v5_schedule.npz")
    configs = json.loads(str(measured["configs"]))
    assert len(configs) == 48
    for i, config in enumerate(configs):
        got, want = (
            np.stack(v5_schedule(config.pop("M"), config.pop("N"), **config), -1),
            measured[f"tiles_{i}"],
        )
        if config["offsets"]:  # coordinates in an empty group mean nothing
            empty = np.diff(config["offsets"])[want[..., 0]] == 0
            got[empty, 1:3] = want[empty, 1:3] = 0
        np.testing.assert_array_equal(got, want)


@given(
    rows=st.lists(st.integers(0, 4000), min_size=1, max_size=5).filter(sum),
    n=st.integers(1, 3000),
    options=st.fixed_dictionaries(
        {
            "multicast_a": st.integers(1, 2),
            "multicast_b": st.integers(1, 2),
            "swizzle": st.integers(0, 5),
            "raster": st.sampled_from(["row", "column"]),
        }
    ),
)
def test_every_tile_is_scheduled_exactly_once(rows, n, options):
    plan = v5_schedule(sum(rows), n, np.cumsum([0, *rows]) if len(rows) > 1 else None, **options)
    taken = sorted(map(tuple, np.stack(plan[:3], -1)[plan.block_has_work].tolist()))
    assert taken == [(g, i, j) for g, m in enumerate(rows) for i in range(0, m, 128) for j in range(0, n, 96)]
