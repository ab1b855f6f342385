"""`mma.sync`: a warp's product of matrices in registers."""

import re

from zeroulp.simulator.architectures import ARCHITECTURES, Instruction
from zeroulp.simulator.ptx.forms import Definition, Form
from zeroulp.simulator.ptx.instructions.floats import operate
from zeroulp.simulator.ptx.jit.control import stack_room
from zeroulp.simulator.ptx.jit.records import Pointer
from zeroulp.simulator.ptx.jit.values import F32, F64, LANES, S64, U32, Value, constant
from zeroulp.simulator.ptx.operands import FormError, Operand
from zeroulp.simulator.ptx.rounding import MODES, with_gpu_nan
from zeroulp.simulator.ptx.state import SLOT_BYTES
from zeroulp.simulator.ptx.tensor_step import COLUMNS, ELEMENT_BITS, Multiplier, accumulate, put_a, put_b

ACCUMULATORS = ("f32", "f16", "s32")


def dimensions(form: Form) -> tuple[int, int, int]:
    """M, N and K."""
    form.ignore("sync", "aligned")
    for name in form.modifiers:
        if match := re.fullmatch(r"m(\d{1,3})n(\d{1,3})k(\d{1,3})", name):
            form.ignore(name)
            return int(match[1]), int(match[2]), int(match[3])
    raise FormError("it has no shape")


def multiplier_of(form: Form, instruction: Instruction, depth: int) -> Multiplier:
    accumulator, a, b = form.choice(ACCUMULATORS), form.choice(ELEMENT_BITS), form.choice(ELEMENT_BITS)
    if ELEMENT_BITS[a] != ELEMENT_BITS[b] or depth * ELEMENT_BITS[a] not in (128, 256):
        raise FormError(f"it has no K of {depth} for {a} and {b}")
    if accumulator == "s32" and {a, b} <= {"s8", "u8"}:
        return Multiplier(a, b, accumulator, depth, None, form.flag("satfinite"))
    formats = {"f32" if name == "tf32" else name for name in (a, b)}
    for core in ARCHITECTURES[form.arch]:
        if (core.instruction, core.accumulator.name) == (instruction, accumulator) and formats <= {
            *core.operands
        }:
            return Multiplier(a, b, accumulator, depth, core)
    raise FormError(f"the tensor core of {form.arch} does not add {a} times {b} in {accumulator}")


def _of_doubles(form: Form, m: int, k: int, operands: list[Operand]) -> None:
    """A fused multiply-add for each k in turn."""
    mode, halves = form.option(MODES, "rn"), m // 8
    form.ignore("f64")
    counts = 2 * halves, k // 4 * halves, k // 4, 2 * halves
    targets, *sources = (x.items(count) for x, count in zip(operands, counts, strict=True))
    a, b, totals = ([x.read(F64) for x in registers] for registers in sources)
    for number, target in enumerate(targets):
        total = totals[number]
        for step in range(k):
            x = a[step // 4 * halves + number // 2].shuffled([lane & -4 | step % 4 for lane in range(LANES)])
            y = b[step // 4].shuffled([(2 * (lane % 4) + number % 2) * 4 + step % 4 for lane in range(LANES)])
            total = with_gpu_nan(operate("fma", mode, False, x, y, total), y, total, x)
        target.write(total)


def _put_b(multiplier: Multiplier, form: Form, register: int, words: Value) -> Value:
    """Lane l holds column l // 4, and the part of K that lane l of A does."""
    count, unusual = multiplier.per_word("b"), constant(0)
    for element in range(count):
        decoded = multiplier.decode("b", words >> 32 // count * element)
        unusual |= multiplier.unusual(decoded[1])
        for quad in range(4):
            values, exponents = (x.shuffled([4 * column + quad for column in COLUMNS[:8]]) for x in decoded)
            put_b(
                form.warp.cluster.matrices.b.parts, (4 * register + quad) * count + element, values, exponents
            )
    return unusual


def _mma(form: Form) -> None:
    (m, n, k), (d, a, b, c) = dimensions(form), form.operands(4)
    if m not in (8, 16) or n != 8 or k not in (4, 8, 16, 32) or not (form.flag("row") and form.flag("col")):
        raise FormError("only m8n8 and m16n8 with .row.col are modelled")
    form.converge()
    if "f64" in form.modifiers:
        _of_doubles(form, m, k, [d, a, b, c])
        return
    multiplier = multiplier_of(form, "mma", k)
    form.choice([multiplier.accumulator])
    matrices, depth, unusual = form.warp.cluster.matrices, k // 4 // multiplier.per_word("a"), constant(0)
    for number, register in enumerate(a.items(depth * m // 8)):
        unusual |= put_a(multiplier, matrices.a, number * 16 // m, register.read(U32))
    for number, register in enumerate(b.items(depth)):
        unusual |= _put_b(multiplier, form, number, register.read(U32))
    count = m // (8 if multiplier.accumulator == "f16" else 4)
    room, offsets = stack_room(4 * SLOT_BYTES), Pointer(stack_room(32), S64)
    slots = [Pointer(room + SLOT_BYTES * number, U32) for number in range(4)]
    for number, register in enumerate(c.items(count)):
        slots[number].lanes = (
            register.read(F32).code if multiplier.accumulator == "f32" else register.read(U32)
        )
    for number in range(4):
        offsets[number] = SLOT_BYTES * number
    accumulate(multiplier)(matrices.a, matrices.b.parts, room, offsets.address, 1, 1, unusual)
    for register, slot in zip(d.items(count), slots, strict=False):
        register.write(slot.lanes)


TABLE = [Definition("mma", _mma)]
