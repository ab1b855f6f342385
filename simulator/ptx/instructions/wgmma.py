"""`wgmma`: a warpgroup's product, of matrices in shared memory. Each warp does its own 16 rows.

Shared memory is read as late as it may be: when a warp of the group waits for the product. The assembler
makes any other use of an accumulator wait too, and so does the `wgmma.touch` that `registers` puts before it.
"""

import operator
from collections.abc import Callable
from functools import cache, reduce

from zeroulp.simulator.ptx.faults import Rule, checked, fail
from zeroulp.simulator.ptx.forms import Definition, Form
from zeroulp.simulator.ptx.instructions.mma import dimensions, multiplier_of
from zeroulp.simulator.ptx.instructions.tensor_maps import swizzled
from zeroulp.simulator.ptx.jit.control import Loop, Variable, first_lane, span, stack_room, when
from zeroulp.simulator.ptx.jit.records import Pointer, load, on_stack, store
from zeroulp.simulator.ptx.jit.routines import Routine, call_at
from zeroulp.simulator.ptx.jit.values import (
    BOOL,
    LANES,
    S32,
    S64,
    U16,
    U32,
    Number,
    Value,
    by_lane,
    joined,
    lane_numbers,
    mask_of,
    minimum,
    select,
)
from zeroulp.simulator.ptx.operands import FormError
from zeroulp.simulator.ptx.state import (
    KEPT_MATRICES,
    PRODUCT_QUEUE,
    SHARED_START,
    SLOT_BYTES,
    Decoded,
    Product,
    Step,
    Warp,
)
from zeroulp.simulator.ptx.tensor_step import COLUMNS, Multiplier, accumulate, put_a, put_b

ADDS, NEGATES_A, NEGATES_B, TRANSPOSES_A, TRANSPOSES_B = (1 << bit for bit in range(5))
_CHUNK = 16
"""So many bytes of a matrix lie together, in any layout."""


def descriptor_offsets(descriptor: Value) -> list[Value]:
    """Its start, its leading offset and its stride, in bytes."""
    return [(descriptor >> shift & 0x3FFF).to(U32) << 4 for shift in (0, 16, 32)]


def operand_address(descriptor: Value, is_transposed: bool, row: Value, k: Value) -> Value:
    """Of a byte of K, or of a 16-bit element in a transposed matrix. A row is one of M, or of N."""
    start, leading, stride = descriptor_offsets(descriptor)
    mode = (descriptor >> 62 & 3).to(U32)
    width = select(mode == 0, 16, 256 >> mode)
    if is_transposed:
        across, down = select(mode == 0, stride, leading), select(mode == 0, leading, stride)
        shift = select(mode == 0, 4, 8 - mode)
        address = (
            start + (2 * row & width - 1) + (2 * row >> shift) * across + (k & 7) * width + (k >> 3) * down
        )
    else:
        along = select(mode == 0, (k >> 4) * leading + (k & 15), k)
        address = start + (row & 7) * width + (row >> 3) * stride + along
    base_offset = (descriptor >> 49 & 7).to(U32) << 7
    return swizzled(address - base_offset, width >> 4) + base_offset


@cache
def _reader(is_transposed: bool) -> Routine:
    def read(warp: Warp, descriptor: Value, first: Value, count: Value, words: Value) -> None:
        """Gives `words` a slot for each of K's eight, with the rows in the order of `COLUMNS`.

        Of its 32 rows, those beyond the count repeat earlier ones.
        """
        lane, chunks = lane_numbers(), stack_room(_CHUNK * LANES)
        start, end = first.to(U32), (first + count).to(U32)
        for half in span(0, 2):
            if is_transposed:
                row, k = minimum(start + 8 * (lane & 3), end - 8), 8 * half.to(U32) + (lane >> 2)
            else:
                row, k = minimum(start + by_lane(COLUMNS), end - 1), (_CHUNK * half).to(U32).spread()
            address = operand_address(descriptor, is_transposed, row, k)
            room = (warp.launch.shared_end - SHARED_START).to(S32) - _CHUNK
            with when(
                wrong := mask_of((address < SHARED_START) | ((address - SHARED_START).view(S32) > room))
            ):
                fail(warp, Rule.SHARED, first_lane(wrong), address[first_lane(wrong)], _CHUNK)
            addresses, shared = on_stack(address), warp.block.shared
            for four in span(0, LANES, 4):
                parts = [load(shared + addresses[four + i], U32, 4) for i in range(4)]
                store(chunks + _CHUNK * four, joined(parts))
            for word in range(4):
                if is_transposed:
                    pairs = load(chunks + SLOT_BYTES * word, U16, 2 * LANES)
                    found = pairs.shuffled([column + LANES * odd for column in COLUMNS for odd in (0, 1)])
                else:
                    found = load(chunks, U32, 4 * LANES).shuffled(range(word, 4 * LANES, 4))
                store(words + SLOT_BYTES * (4 * half + word), found)

    return Routine(read)


def _read(warp: Warp, descriptor: Value, transposes: Value | None, first: Value, count: Number) -> Value:
    """Gives the address of the words. A slot of room follows them."""
    reader = (
        _reader(False).address
        if transposes is None
        else select(transposes != 0, _reader(True).address, _reader(False).address)
    )
    checked(call_at(reader, warp, descriptor, first, count, words := stack_room(9 * SLOT_BYTES)))
    return words


def _decoded_b(multiplier: Multiplier, warp: Warp, product: Product, transposes: Value | None) -> Decoded:
    cluster, count, found = warp.cluster, multiplier.per_word("b"), Variable(-1)
    key = product.b_descriptor, product.complete, product.columns, product.flags & (NEGATES_B | TRANSPOSES_B)
    for number in span(0, minimum(cluster.decoded, KEPT_MATRICES)):
        differences = (cluster.matrices.b[number].key[i] ^ x for i, x in enumerate(key))
        found.now = select(reduce(operator.or_, differences) == 0, number, found.now)
    with when(found.now < 0):
        found.now = cluster.decoded % KEPT_MATRICES
        cluster.decoded += 1
        b, negates = cluster.matrices.b[found.now], product.flags & NEGATES_B != 0
        for i, x in enumerate(key):
            b.key[i] = x
        for first in span(0, product.columns, LANES):
            unusual, columns = Variable(0), minimum(product.columns - first, LANES)
            all_words = _read(warp, product.b_descriptor, transposes, first, columns)
            for word in span(0, 8):
                words = load(all_words + SLOT_BYTES * word, U32, LANES)
                for element in range(count):
                    values, exponents = multiplier.decode("b", words >> 32 // count * element, negates)
                    unusual.now |= multiplier.unusual(exponents)
                    put_b(b.parts[first // LANES], word * count + element, values, exponents)
            b.unusual[first // LANES] = unusual.now
    return cluster.matrices.b[found.now]


@cache
def _completion(multiplier: Multiplier, a_in_registers: bool) -> Routine:
    def complete(warp: Warp, product: Product) -> None:
        matrices, flags, a_unusual = warp.cluster.matrices, product.flags, Variable(0)
        of_a, of_b = (
            flags & flag if multiplier.per_word("a") == 2 else None for flag in (TRANSPOSES_A, TRANSPOSES_B)
        )
        if not a_in_registers:
            a_words = _read(warp, product.a_descriptor, of_a, 16 * (warp.index & 3), 16)
        for number in span(0, 4):
            if a_in_registers:
                words = load(product.a_registers.address + SLOT_BYTES * number, U32, LANES)
            else:
                four = load(a_words + 4 * SLOT_BYTES * (number >> 1) + 32 * (number & 1), U32, 4 * LANES)
                words = four.shuffled([lane % 4 * LANES + COLUMNS.index(lane // 4) for lane in range(LANES)])
            a_unusual.now |= put_a(multiplier, matrices.a, number, words, flags & NEGATES_A != 0)
        b, per_group = (
            _decoded_b(multiplier, warp, product, of_b),
            2 if multiplier.accumulator == "f16" else 4,
        )
        for first in span(0, product.columns, LANES):
            offsets, groups = (
                product.accumulators + first * per_group,
                minimum(product.columns - first, LANES) >> 3,
            )
            part, unusual = b.parts[first // LANES], a_unusual.now | b.unusual[first // LANES]
            accumulate(multiplier)(matrices.a, part, warp.registers, offsets, groups, flags & ADDS, unusual)

    return Routine(complete)


@Routine
def _complete_more(warp: Warp, stop: Value) -> None:
    """Shared memory must be as it was for the products that were completed last, in this block."""
    queue, pc = warp.product_queue, warp.pc
    with Loop() as loop:
        loop.end_if(queue.head >= stop)
        product = warp.products[queue.head % PRODUCT_QUEUE]
        warp.pc = product.pc
        checked(call_at(product.complete, warp, product))
        queue.head += 1
        warp.cluster.work += 1
    warp.pc = pc


def complete_up_to(warp: Warp, stop: Value) -> Value:
    warp.cluster.decoded = 0
    return _complete_more(warp, stop)


def _issue(form: Form) -> None:
    """Its last operand is the set of accumulators that `registers` gave it."""
    m, n, k = dimensions(form)
    multiplier, warp = multiplier_of(form, "wgmma", k), form.warp
    if m != 64 or n % 8 or not 0 < n <= 256 or k != 8 * multiplier.per_word("a"):
        raise FormError(f"it has no shape m{m}n{n}k{k}")
    count = 5 + (2 if multiplier.core else 0)
    transposable = (
        0
        if multiplier.per_word("a") != 2
        else 1
        if form.operands()[1:] and form.operands()[1].is_group
        else 2
    )
    d, a, b, adds, *options, accumulator_set = form.operands(count + transposable)
    accumulators = d.items(n // (4 if multiplier.accumulator == "f16" else 2))
    if any(register.bits != 32 for register in accumulators):
        raise FormError("its accumulators must be registers of 32 bits")
    form.converge()
    queue, lane = warp.product_queue, first_lane(form.mask)
    checked(complete_up_to(warp, queue.tail + 1 - PRODUCT_QUEUE))
    product = warp.products[queue.tail % PRODUCT_QUEUE]
    product.complete, product.pc, product.group = (
        _completion(multiplier, a.is_group).address,
        warp.pc,
        warp.product_groups,
    )
    product.accumulators = form.frame.words.address + 8 * accumulators[0].number
    product.columns, product.accumulator_set = n, accumulator_set.constant
    product.b_descriptor = b.read_lane(S64, lane)
    for number, register in enumerate(a.items(4) if a.is_group else ()):
        Pointer(product.a_registers.address + SLOT_BYTES * number, U32).lanes = register.read(U32)
    if not a.is_group:
        product.a_descriptor = a.read_lane(S64, lane)
    flags = adds.read(BOOL)[lane].to(S64) * ADDS
    for flag, option in zip((NEGATES_A, NEGATES_B), options, strict=False):
        flags |= (option.constant < 0).to(S64) * flag
    for flag, option in zip((TRANSPOSES_B, TRANSPOSES_A), reversed(options[2:]), strict=False):
        flags |= (option.constant != 0).to(S64) * flag
    product.flags = flags
    queue.tail += 1


def _last_where(warp: Warp, holds: Callable[[Product], Value]) -> Value:
    """The number after that of the last pending product of a kind."""
    stop = Variable(0)
    for number in span(warp.product_queue.head, warp.product_queue.tail):
        stop.now = select(holds(warp.products[number % PRODUCT_QUEUE]), number + 1, stop.now)
    return stop.now


def _touch(form: Form) -> None:
    sets = form.operands(1)[0].constant
    checked(
        complete_up_to(form.warp, _last_where(form.warp, lambda product: product.accumulator_set & sets != 0))
    )


def _commit(form: Form) -> None:
    _fence(form)
    form.warp.product_groups += 1


def _wait(form: Form) -> None:
    """For the whole warpgroup's products: kernels let one thread release a stage for all four warps."""
    form.ignore("sync", "aligned")
    warp = form.warp
    form.converge()
    done, first = warp.product_groups - form.operands(1)[0].constant, warp.index & -4
    for index in span(first, minimum(first + 4, warp.launch.warps)):
        other = warp.block.warps[index]
        with when((other.product_groups < done) & (other.live != 0)):
            form.poll(Step.RETRY)
    warp.cluster.decoded = 0
    for index in span(first, minimum(first + 4, warp.launch.warps)):
        other = warp.block.warps[index]
        checked(_complete_more(other, _last_where(other, lambda product: product.group < done)))


def _fence(form: Form) -> None:
    form.ignore("sync", "aligned")
    form.operands(0)
    form.converge()


TABLE = [
    Definition("wgmma.mma_async", _issue),
    Definition("wgmma.touch", _touch),
    Definition("wgmma.commit_group", _commit),
    Definition("wgmma.wait_group", _wait),
    Definition("wgmma.fence", _fence),
]
