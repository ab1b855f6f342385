"""Kernels of one warp in which each access has a pattern of its own, read from a table.

The assembler cannot see the addresses, so it can neither merge these accesses nor split them.
"""

import re

import numpy as np

from zeroulp.simulator.formats import Array

ROOM_BYTES, PATTERNS = 16384, 128
FIRST_LINE = 100
"""The source line of the first pattern. The others follow."""
_TYPES = "u8", "u16", "b32", "v2.b32", "v4.b32"
OPCODES = [
    *(f"{name}.{space}.{type}" for space in ("shared", "global") for name in ("ld", "st") for type in _TYPES),
    *(f"{name}matrix.sync.aligned.m8n8.x{count}.shared.b16" for name in ("ld", "st") for count in (1, 2, 4)),
    "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16",
    *("atom.shared.add.u32", "atom.shared.exch.b64", "red.shared.max.u32"),
    *("atom.global.add.u32", "red.global.add.f32", "red.global.add.u64"),
    *(
        f"cp.async.{kind}.shared.global {size}"
        for kind, size in (("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16))
    ),
    # An opcode's place seeds its patterns, so new ones go last.
    *(f"ldmatrix.sync.aligned.m8n8.x{count}.trans.shared.b16" for count in (1, 2)),
    *(f"stmatrix.sync.aligned.m8n8.x{count}.trans.shared.b16" for count in (1, 2, 4)),
]


def _registers(opcode: str) -> int:
    return int(found[1]) if (found := re.search(r"\.[vx](\d)", opcode)) else 1


def lane_bytes(opcode: str) -> int:
    if "matrix" in opcode:
        return 16
    number = int(re.findall(r"\d+", opcode)[-1])
    return number if opcode.startswith("cp") else number // 8 * _registers(opcode)


def _pattern(random: np.random.Generator, size: int) -> Array:
    lane = np.arange(32)
    kinds = [
        lane,
        lane * random.choice([2, 3, 4, 8, 16, 17]),
        lane + random.integers(8),
        random.permutation(32),
        random.integers(random.choice([2, 8, 32, 64, 512]), size=32),
        random.integers(64, size=32)[lane & ~random.choice([1, 2, 3, 4, 8, 16, 24, 31])],
        lane % (across := random.choice([2, 4, 8, 16])) + lane // across * random.choice([8, 16, 32, 33, 64]),
        lane ^ lane >> 3,
    ]
    return np.asarray(kinds[random.integers(len(kinds))] * size % ROOM_BYTES)


def _mask(random: np.random.Generator) -> Array:
    lane = np.arange(32)
    kinds = [
        lane < random.integers(1, 32),
        lane >= random.integers(1, 32),
        lane % random.choice([2, 4, 8, 32]) == 0,
        (random.random(32) < random.random()) | (lane == random.integers(32)),
    ]
    return np.asarray(kinds[random.integers(len(kinds))])


def table(opcode: str) -> Array:
    """[pattern, lane, word]: an offset, or -1 for a lane that sits out; a copy's source, and its bytes."""
    random, size = np.random.default_rng(OPCODES.index(opcode)), lane_bytes(opcode)
    words = np.zeros((PATTERNS, 32, 4), np.int32)
    for number, row in enumerate(words):
        is_whole = number % 2 == 0 or "matrix" in opcode
        row[:, 0] = np.where(is_whole | _mask(random), _pattern(random, size), -1)
        row[:, 1] = _pattern(random, size) if number % 4 > 1 else np.arange(32) * size
        row[:, 2] = size * (_mask(random) | (number % 16 < 12))
    return words


def _access(opcode: str) -> str:
    name, *size = opcode.split()
    at = "[%at]" if "shared" in name else "[%far]"
    listed = ", ".join(f"%v{i}" for i in range(_registers(name)))
    values = "%wide" if name.endswith("64") else f"{{{listed}}}" if re.search(r"\.[vx]\d", name) else listed
    operands = {
        "ld": f"{values}, {at}",
        "st": f"{at}, {values}",
        "at": f"{values}, {at}, {values}",
        "re": f"{at}, {values}",
        "cp": f"{at}, [%far], {''.join(size)}, %bytes",
    }
    return f"{'' if 'matrix' in name else '@%on '}{name} {operands[name[:2]]};"


def ptx(opcode: str, patterns: int = PATTERNS) -> str:
    """The kernel `probe`, which takes the table and `ROOM_BYTES` of global memory."""
    steps = (
        f""".loc 1 1 0
        ld.global.v4.b32 {{%offset, %source, %bytes, %spare}}, [%table + {512 * number}];
        setp.ge.s32 %on, %offset, 0; add.u32 %at, %base, %offset;
        cvt.u64.u32 %far, {"%source" if opcode.startswith("cp") else "%offset"}; add.u64 %far, %far, %room;
        .loc 1 {FIRST_LINE + number} 0
        {_access(opcode)}
        .loc 1 1 0
        add.u32 %sum, %sum, %v0; add.u32 %sum, %sum, %v1; add.u32 %sum, %sum, %v2; add.u32 %sum, %sum, %v3;
        """
        for number in range(patterns)
    )
    return f""".version 8.7
        .target sm_90a
        .address_size 64
        .visible .entry probe(.param .u64 table, .param .u64 room)
        {{
        .reg .pred %on; .reg .b32 %v<4>, %offset, %source, %bytes, %spare, %at, %base, %sum;
        .reg .b64 %table, %room, %far, %wide;
        .shared .align 1024 .b8 tile[{ROOM_BYTES}];
        .loc 1 1 0
        ld.param.u64 %table, [table]; ld.param.u64 %room, [room]; mov.u32 %base, tile; mov.u32 %sum, %tid.x;
        mad.wide.u32 %table, %sum, 16, %table; mov.b64 %wide, %table;
        mov.u32 %v0, %sum; mov.u32 %v1, %sum; mov.u32 %v2, %sum; mov.u32 %v3, %sum;
        {"".join(steps)}
        cp.async.wait_all;
        cvt.u32.u64 %spare, %wide; add.u32 %sum, %sum, %spare;
        st.global.b32 [%table + 12], %sum;
        ret;
        }}
        .file 1 "probe"
        """
