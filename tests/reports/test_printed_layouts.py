"""Layouts as CuTe and Triton print them. The data is theirs, saved by the two scripts in benchmarks/."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import zeroulp
from zeroulp.simulator import Layout, swizzle

CUTE, TRITON = (
    json.loads((Path(__file__).parents[1] / "data" / f"{name}_layouts.json").read_text())
    for name in ("cute", "triton")
)
SWIZZLED = "Sw<3,3,3> o _0 o (_16,_64):(_64,_1)"
BLOCKED = (
    "#ttg.blocked<{sizePerThread = [1, 8], threadsPerWarp = [8, 4], warpsPerCTA = [4, 1], order = [1, 0]}>"
)
MMA = "#ttg.nvidia_mma<{versionMajor = 2, versionMinor = 0, warpsPerCTA = [1, 1], instrShape = [16, 8]}>"
SHARED = "#ttg.swizzled_shared<{vec = 8, perPhase = 1, maxPhase = 8, order = [1, 0]}>"


def columns(text, **settings):
    return zeroulp.layout(text, **settings).grids[0].columns


def test_offsets_are_cutes():
    for text, pairs in CUTE["offsets"].items():
        picture = zeroulp.layout(text)
        for index, offset in pairs:
            column, row = divmod(index, picture.grids[0].shape[0])
            assert picture.at(row, column)[0]["offset"] == offset, text


def test_fragments_are_cutes():
    for name, text in CUTE["fragments"].items():
        grid = zeroulp.layout(name).grids[0]
        theirs = columns(text, tile=grid.shape)
        first_product = grid.values.get("product", 0 * grid.colour) == 0
        ours = [grid.values[axis][first_product].tolist() for axis, _ in grid.axes]
        assert ours == [theirs["row"], theirs["column"]], name


def test_holders_are_tritons():
    for text, saved in TRITON.items():
        grid = zeroulp.layout(text).grids[0]
        want = np.zeros_like(grid.colour)
        for name, numbers in saved["bases"].items():
            for bit, number in enumerate(numbers):
                want ^= (grid.values[name] >> bit & 1) * number
        assert len(want) == 1 << sum(map(len, saved["bases"].values())), text
        assert (grid.values["row"] * saved["shape"][-1] + grid.values["column"] == want).all(), text
        assert columns(saved["gluon"], shape=saved["shape"])["row"] == grid.columns["row"], text


@pytest.mark.parametrize(
    "text",
    [
        SWIZZLED,
        " Swizzle<3, 3, 3> o (16, 64) : (64, 1)\n",
        "S<3,3,3> o 0 o ((8,2),64):((64,512),1)",
        "SW_3_3_3 o 0 o (16, 64):(64, 1)",
        "Sw<3,4,3> o smem_ptr[16b](unset) o (_16,_64):(_64,_1)",
        "Sw<3,4,3>_smem_ptr[16b](0x7f3c00000400) o (_16,_64):(_64,_1):",
        f"!ttg.memdesc<16x64xbf16, {SHARED}, #ttg.shared_memory, mutable>",
        f"#shared = {SHARED}\n#smem = #ttg.shared_memory\n!ttg.memdesc<16x32xf16, #shared, #smem, 2x16x64>",
        "!ttg.memdesc<16x64xf16, #ttg.nvmma_shared<{swizzlingByteWidth = 128, elementBitWidth = 16}>, #smem>",
    ],
)
def test_each_spelling_of_the_128_byte_swizzle_is_the_hardwares(text):
    picture = zeroulp.layout(text, element_bytes=2, access="ldmatrix.x4")
    assert picture.grids[0].columns["address"] == swizzle(128, 16).table()[0][:, ::2].ravel().tolist()
    assert (picture.conflicts.ways, picture.conflicts.cycles) == (1, 4)


@pytest.mark.parametrize(
    ("text", "settings", "ways"),
    [
        ("(_16,_64):(_64,_1)", {}, 8),
        ("Sw<3,4,3> o _0 o (_16,_64):(_64,_1)", {}, 2),  # in elements, this is not the hardware's
        ("(64,16):(1,64)", {"access": "ldmatrix.x4.trans"}, 8),
        ("Sw<3,3,3> o (64,16):(1,64)", {"access": "stmatrix.x4.trans"}, 1),
        ("(64,16):(1,64)", {"along": "column"}, 1),
        ("(32,32):(32,1)", {"element_bytes": 4, "access": "st4"}, 32),
        ("(32,32):(32,1)", {"element_bytes": 4, "access": "st4", "active": range(6)}, 6),
        ("(32,32):(33,1)", {"element_bytes": 4, "access": "st4"}, 1),
        ("(32,16):(16,1)", {"element_bytes": 8, "access": "st8"}, 16),
        ("(32,64):(4096,1)", {"access": "ld16"}, 8),
        ("#ttg.padded_shared<[64:+8] {order = [1, 0], shape = [16, 64]}>", {}, 1),
        (BLOCKED, {"shape": "32x64", "access": "st16"}, 2),
        (MMA, {"shape": (16, 64), "access": "st4"}, 8),
        (MMA, {"shape": (16, 64), "access": "st4", "memory": SWIZZLED}, 1),
        (MMA, {"shape": (16, 64), "access": "st4", "memory": SHARED}, 1),
    ],
    ids=str,
)
def test_conflicts(text, settings, ways):
    picture = zeroulp.layout(text, **settings)
    assert picture.conflicts.ways == ways
    assert ("conflict-free" if ways == 1 else f"{ways}-way") in picture._repr_svg_()


def test_a_layout_that_the_usual_access_does_not_fit_is_still_drawn():
    picture = zeroulp.layout("_8:_2")
    assert (picture.conflicts, picture.at(3)[0]["offset"]) == (None, 6)


def test_conflicts_of_a_users_own_layout():
    def tile(pitch):
        return Layout("mine", (("m", 32), ("k", 32)), (("at", 32 * pitch),), lambda m, k: (m * pitch + k,))

    assert [zeroulp.layout(tile(x), element_bytes=4, access="st4").conflicts.ways for x in (32, 33)] == [
        32,
        1,
    ]
    assert zeroulp.layout(swizzle(64, 16), access="stmatrix.x4").conflicts.ways == 1
    lanes = Layout("mine", (("lane", 32),), (("offset", 64),), lambda lane: (2 * lane,))
    assert zeroulp.layout(lanes, element_bytes=4, access="st4").conflicts.ways == 2
    assert zeroulp.layout(lanes, element_bytes=4, access="st4", active=range(16)).conflicts.ways == 1
    with pytest.raises(zeroulp.InputError, match="to one offset"):
        zeroulp.layout(swizzle(64).inverse, access="ld4")


def test_lines_of_ir_gluon_and_printed_bases_say_the_same():
    want = columns(f"#ttg.dot_op<{{opIdx = 0, parent = {MMA}, kWidth = 2}}>")
    lines = f"""#blocked = {BLOCKED}
    #mma = {MMA}
    %a = ttg.convert_layout %x : tensor<16x16xf16, #blocked>
        -> tensor<16x16xf16, #ttg.dot_op<{{opIdx = 0, parent = #mma, kWidth = 2}}>> loc(#loc3)"""
    gluon = "gl.DotOperandLayout(0, gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]), k_width=2)"
    bases = """
     - register=1 -> (1, 0)
       register=2 -> (0, 8)
       register=4 -> (8, 0)
     - lane=1 -> (2, 0)
       lane=2 -> (4, 0)
       lane=4 -> (0, 1)
       lane=8 -> (0, 2)
       lane=16 -> (0, 4)
     - warp is a size 1 dimension
    where out dims are: [dim1 (size 16), dim0 (size 16)]"""
    assert columns(lines) == columns(gluon) == columns(bases) == want
    assert want["column"] == columns("mma.m16n8k16.a")["k"]


def test_padding_and_buffers_move_offsets():
    padded = "#ttg.padded_shared<[2:+1, 4:+2] {order = [0], shape = [8]}>"
    assert columns(padded)["offset"] == [0, 1, 3, 4, 8, 9, 11, 12]
    one = columns(SWIZZLED)["offset"]
    assert columns(SHARED, shape=(3, 16, 64))["offset"] == [1024 * i + x for i in range(3) for x in one]


def test_on_the_command_line(cli, tmp_path):
    want = "row 1, column 0, offset 72, address 144, line 1, bank 4\n"
    assert cli("layout", SWIZZLED, "--at", "1,0").out == want
    done = cli("layout", BLOCKED, "--set", "shape=64,32", "--at", "41,9", "-o", "a.html")
    assert done.out.startswith("warp 1, lane 5, register 9, row 41, column 9\n")
    assert "#ttg.blocked&lt;{" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("(4,8):(1,4", {}, "a CuTe layout is shape:stride"),
        ("(4,(2,2)):(1,4)", {}, "nested alike"),
        ("(?,8):(1,?)", {}, "a number for each size"),
        ("(0,8):(1,4)", {}, "at least 1"),
        ("(4,8):(-1,4)", {}, "put `3 o` before it"),
        ("(4096,4096):(4096,1)", {}, "65,536 entries"),
        (f"4:{10**30}", {}, "below 2^40"),
        ("(" * 500 + "1" + ")" * 500 + ":1", {}, "cannot read"),
        ("1:" + "1" * 30_000, {}, "at most 20,000 characters"),
        ("Sw<3,3,2> o 8:1", {}, "bits is at most"),
        ("Sw<3,2,4> o (16,64):(64,1)", {"access": "ldmatrix.x4"}, "breaks up the 16 bytes"),
        ("smem_ptr[16b](unset) o 8:1", {"element_bytes": 4}, "the layout is for 2"),
        ("(4,8):(1,4)", {"tile": (4, 4)}, "results below 16"),
        (BLOCKED[:-1], {}, "lacks its closing >"),
        (BLOCKED.replace("order", "ordre"), {}, "unknown field `ordre`"),
        (BLOCKED.replace("[1, 0]", "[1, 1]"), {}, "each of the 2 dimensions once"),
        (BLOCKED, {"shape": (48, 32)}, "48 is none"),
        (BLOCKED, {"shape": 64}, "has 2 dimensions"),
        (BLOCKED, {"shape": (1024, 1024)}, "65,536 entries"),
        (BLOCKED, {"access": "st16", "memory": SWIZZLED}, "the memory is 16 × 64"),
        ("tensor<16x16xf16, #mma>", {}, "#mma is not defined"),
        ("#a = #ttg.slice<{dim = 0, parent = #a}>", {}, "name itself"),
        ("#ttg.amd_mfma<{version = 3}>", {}, "is not drawn"),
        ("#ttg.shared_linear<{offset = [[1], [3], [2]]}>", {}, "an offset for each element"),
        ("BlockedLayout([N], [32], [4], [0])", {}, "numbers only"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_bad_text_is_refused_with_its_cause(text, settings, message):
    with pytest.raises(zeroulp.InputError, match=re.escape(message)):
        zeroulp.layout(text, **settings)
