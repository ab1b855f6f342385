import numpy as np
import pytest

from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.simulator import chain
from zeroulp.simulator.formats import FORMATS, round_to

FORMS = [
    *(
        (target, name, k, "f32")
        for target in ("sm_80", "sm_90")
        for name, k in (("f16", 16), ("bf16", 16), ("tf32", 8))
    ),
    *((target, "e4m3", 32, "f32") for target in ("sm_89", "sm_90")),
    ("sm_90", "f16", 8, "f32"),
    ("sm_90", "f16", 16, "f16"),
    ("sm_90", "e5m2", 32, "f16"),
]
BLOCKS = 48


def registers(first, count):
    return "{" + ", ".join(f"%r{first + i}" for i in range(count)) + "}"


def operands(fmt, rows, columns, draws):
    """A third of the blocks are ordinary, a third span the format's range, and a third have specials too."""
    shape, top = (BLOCKS // 3, rows, columns), min(fmt.bias, 70)
    wide = draws.floats(shape, -top - 4, top, fmt)
    return np.concatenate(
        [round_to(draws.fine_bell(shape), fmt), wide, draws.sprinkle(wide, special_values(fmt), 40)]
    )


@pytest.mark.parametrize(("target", "name", "k", "accumulator"), FORMS)
def test_mma_is_the_tensor_cores_definition(run_lines, same_bits, target, name, k, accumulator):
    draws, fmt, sums = Draws((name, k)), FORMATS[name.replace("tf", "f")], FORMATS[accumulator]
    a, b, c = operands(fmt, 16, k, draws), operands(fmt, 8, k, draws), operands(sums, 16, 8, draws)
    depth = k * fmt.dtype.itemsize // 16
    of_a = a.view(np.uint32).reshape(-1, 2, 8, depth, 4).transpose(0, 2, 4, 3, 1).reshape(BLOCKS, 32, -1)
    of_b = b.view(np.uint32).reshape(-1, 8, depth, 4).transpose(0, 1, 3, 2).reshape(BLOCKS, 32, -1)
    of_c = c.view(np.uint32).reshape(BLOCKS, 2, 8, 4, -1).transpose(0, 2, 3, 1, 4).reshape(BLOCKS, 32, -1)
    words, count = np.concatenate([of_c, of_a, of_b], axis=2), of_c.shape[2]
    d, rest = registers(0, count), f"{registers(count, 2 * depth)}, {registers(count + 2 * depth, depth)}"
    body = f"mad.lo.u32 %t, %b, 32, %t; mad.wide.u32 %d0, %t, {4 * words.shape[2]}, %a0;"
    body += "".join(f"ld.u32 %r{i}, [%d0+{4 * i}];" for i in range(words.shape[2]))
    body += f"mma.sync.aligned.m16n8k{k}.row.col.{accumulator}.{name}.{name}.{accumulator} {d}, {rest}, {d};"
    body += "".join(f"st.u32 [%d0+{4 * i}], %r{i};" for i in range(count))
    run_lines(body, words, grid=BLOCKS, target=target)
    got = words[..., :count].reshape(BLOCKS, 8, 4, 2, -1).transpose(0, 3, 1, 2, 4).copy().view(sums.dtype)
    want = [chain(*x, arch=target, instruction="mma", oracle="numpy") for x in zip(a, b, c, strict=True)]
    same_bits(got.reshape(c.shape), np.stack(want))
