"""The layouts of operands against the executor, which shares no indexing with them."""

from itertools import pairwise

import numpy as np
import pytest

from zeroulp.simulator.formats import FORMATS
from zeroulp.simulator.layouts.core import Descriptor
from zeroulp.simulator.layouts.fragments import fragment, parse_instruction

DTYPES = {"s8": np.int8, "s32": np.int32, "f64": np.float64, "tf32": np.float32}
DTYPES |= {name: FORMATS[name].dtype for name in ("f32", "f16", "bf16", "e4m3")}


def small_integers(seed, *shape):
    """So that each sum is exact in every format."""
    return np.random.default_rng(seed).integers(-3, 4, shape)


def held(opcode, operand, matrix, dtype):
    """[thread, byte]"""
    values = matrix[fragment(parse_instruction(f"{opcode}.{operand}")).table()].astype(DTYPES[dtype])
    return values.reshape(-1, values.shape[-1]).view(np.uint8)


def run_on_registers(run_lines, operands, bits, instruction, *others):
    """Each thread loads its operands, and then stores the first. `instruction` has a {} for each."""
    ends, size = np.cumsum([0, *(x.shape[1] for x in operands)]), bits // 8
    groups = [range(start // size, end // size) for start, end in pairwise(ends)]
    body = f".reg .b{bits} %x<80>; mad.wide.u32 %d0, %t, {ends[-1]}, %a0;"
    body += "".join(f"ld.b{bits} %x{i}, [%d0+{size * i}];" for i in range(groups[-1].stop))
    body += instruction.format(*("{" + ", ".join(f"%x{i}" for i in group) + "}" for group in groups))
    body += "".join(f"st.b{bits} [%d0+{size * i}], %x{i};" for i in groups[0])
    memory = np.concatenate(operands, axis=1)
    return run_lines(body, memory, *others, block=len(memory))[:, : ends[1]]


@pytest.mark.parametrize(
    ("m", "k", "dtype", "sums"),
    [
        (8, 4, "f64", "f64"),
        (16, 16, "f64", "f64"),
        (8, 16, "s8", "s32"),
        (16, 16, "s8", "s32"),
        (16, 4, "tf32", "f32"),
        (16, 8, "tf32", "f32"),
        (16, 8, "f16", "f16"),
        (16, 32, "e4m3", "f32"),
    ],
)
def test_mma_multiplies_the_fragments(run_lines, m, k, dtype, sums):
    opcode = f"mma.sync.aligned.m{m}n8k{k}.row.col.{sums}.{dtype}.{dtype}.{sums}"
    a, b, c = small_integers(0, m, k), small_integers(1, 8, k), small_integers(2, m, 8)
    operands = [held(opcode, "c", c, sums), held(opcode, "a", a, dtype), held(opcode, "b", b, dtype)]
    got = run_on_registers(run_lines, operands, 64 if dtype == "f64" else 32, opcode + " {0}, {1}, {2}, {0};")
    np.testing.assert_array_equal(got, held(opcode, "d", a @ b.T + c, sums))


@pytest.mark.parametrize(
    ("k", "dtype", "sums", "options"),
    [(8, "tf32", "f32", ", 1, 1"), (16, "f16", "f16", ", 1, 1, 0"), (32, "s8", "s32", "")],
)
def test_wgmma_takes_a_from_registers(run_lines, k, dtype, sums, options):
    opcode = f"wgmma.mma_async.sync.aligned.m64n24k{k}.{sums}.{dtype}.{dtype}"
    a, b, c = small_integers(0, 64, k), small_integers(1, 24, k), small_integers(2, 64, 24)
    descriptor, stored = Descriptor(0, 0, 256, 128), np.zeros(1024, np.uint8)
    stored[descriptor.addresses(24)] = b.astype(DTYPES[dtype]).view(np.uint8)
    lines = f"""mad.wide.u32 %d1, %t, 8, %a1; ld.b64 %d2, [%d1]; mov.u32 %r0, s; mad.lo.u32 %r1, %t, 8, %r0;
    st.shared.b64 [%r1], %d2; fence.proxy.async; bar.sync 0;
    shr.u32 %r0, %r0, 4; cvt.u64.u32 %d3, %r0; add.u64 %d3, %d3, {descriptor.bits}; wgmma.fence.sync.aligned;
    {opcode} {{0}}, {{1}}, %d3, 1{options};
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
    got = run_on_registers(
        run_lines, [held(opcode, "c", c, sums), held(opcode, "a", a, dtype)], 32, lines, stored
    )
    np.testing.assert_array_equal(got, held(opcode, "acc", a @ b.T + c, sums))
