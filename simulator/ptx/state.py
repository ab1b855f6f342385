"""The simulated machine, as the records that compiled code works on."""

from enum import IntEnum, auto

from zeroulp.simulator.ptx.jit.records import Field, Fields, Inner, Link, Record
from zeroulp.simulator.ptx.jit.values import F32, LANES, S16, S32, U8, U16, U32

SLOT_BYTES = 4 * LANES
"""A register of up to 32 bits has one slot, and one of 64 two. A predicate is a mask at a slot's start."""
TAG_SHIFT, MAX_SEGMENTS = 48, 4096
"""Above this bit, an address of global memory has the number of its segment."""
SHARED_WINDOW, LOCAL_WINDOW = 0x7F01 << TAG_SHIFT, 0x7F02 << TAG_SHIFT
SHARED_START = 1024
"""As on Hopper, which keeps what lies below for the system."""
RANK_SHIFT = 24
"""Above this bit, a shared address has 1 more than the rank of a block in the cluster, or 0 for its own."""
BARRIERS = 16
COPY_QUEUE, PRODUCT_QUEUE, TRANSFER_QUEUE = 128, 64, 512
"""When a queue of asynchronous work is full, its oldest entry completes early."""
KEPT_MATRICES = 8


class Step(IntEnum):
    """What an instruction's handler tells the scheduler. A negative number is a fault."""

    NEXT = 0
    JUMP = auto()
    """To the warp's `targets`."""
    REGROUP = auto()
    """It is done, and some lanes can no longer run."""
    RETRY = auto()
    """It is not done, and some lanes cannot run until it can be."""


class Segment(Record):
    """A tensor, a kernel's parameters, or a variable of the module."""

    start = Field()
    end = Field()
    host = Field()
    """Where `start` lies in this process."""
    is_writable = Field()


class Instruction(Record):
    handler = Field()
    operands = Field()
    """The address of a word for each: a register's offset, or a constant."""
    guard = Field()
    """The offset of its predicate."""
    guard_flip = Field()


class Launch(Record):
    code = Link(lambda: Instruction)
    segments = Link(lambda: Segment)
    segment_count = Field()
    grid = Fields(3)
    block = Fields(3)
    cluster = Fields(3)
    threads = Field()
    """Of a block."""
    warps = Field()
    blocks = Field()
    """Of a cluster."""
    shared_end = Field()
    dynamic_shared_bytes = Field()
    register_bytes = Field()
    """Of a warp. Its local memory follows them."""
    local_bytes = Field()
    """Of a thread."""
    grid_barrier = Field()
    """The kernel's address of what a driver gives a cooperative launch."""
    seed = Field()
    print_hook = Field()
    extra = Field()
    """The address of an instrument's own record. Blocks and warps have such a field too."""
    start_hook = Field()
    """An instrument's routine, which gets each cluster as it starts."""
    cluster_count = Field()
    next_cluster = Field()
    is_stopped = Field()
    doubted_lines = Fields(2)
    """For each reason, a line of PTX whose values raised that doubt, or 0."""


class Fault(Record):
    code = Field()
    warp = Field()
    lane = Field()
    pc = Field()
    address_used = Field()
    size_used = Field()


class Queue(Record):
    """Counts that only grow. An entry lies at its number, modulo the room."""

    head = Field()
    tail = Field()


class Copy(Record):
    """One `cp.async` of a warp."""

    lanes = Field()
    """Those that are still to do."""
    length = Field()
    targets = Fields(LANES)
    sources = Fields(LANES)
    source_sizes = Fields(LANES, S32)
    groups = Fields(LANES, S32)


class Product(Record):
    """One `wgmma` of a warp."""

    complete = Field()
    """The routine that does its work."""
    accumulators = Field()
    """The address of their offsets."""
    accumulator_set = Field()
    group = Field()
    pc = Field()
    a_descriptor = Field()
    b_descriptor = Field()
    columns = Field()
    flags = Field()
    a_registers = Fields(4 * LANES, U32)


class TensorMap(Record):
    """The executor's own form of the 128 opaque bytes of a `CUtensorMap`."""

    base = Field()
    strides = Fields(4)
    """In bytes, of all axes but the first."""
    sizes = Fields(5, U32)
    box = Fields(5, U16)
    steps = Fields(5, U8)
    last_axis = Field(U8)
    element_type = Field(U8)
    """As `tensormap.replace` numbers them."""
    interleave = Field(U8)
    swizzle = Field(U8)
    """0 for none, then 1 to 3 for 32, 64 and 128 bytes."""
    fills_with_nan = Field(U8)


class Transfer(Record):
    """One bulk copy of a thread, or one arrival that waits for a warp's `cp.async`."""

    complete = Field()
    """The routine that does its work, or 0 once it is done."""
    warp = Link(lambda: Warp)
    lanes = Field()
    pc = Field()
    barrier = Field()
    """The mbarrier that it completes on, if it is in no bulk group."""
    group = Field()
    target = Field()
    source = Field()
    length = Field()
    block = Link(lambda: Block)
    """Whose shared memory a box lies in."""
    coordinates = Fields(5)
    map = Inner(TensorMap)


class Barrier(Record):
    arrived = Field()
    expected = Field()
    """In threads."""
    holding = Field()
    """How many warps wait at it."""
    votes = Field()
    ayes = Field()


class Factor(Record):
    """A, or 32 columns of B, decoded: K is the slow axis, and each value has its exponent."""

    values = Fields(32 * LANES, F32)
    exponents = Fields(32 * LANES, S16)


class Decoded(Record):
    """The B of a `wgmma`, for the other warps and products that complete at the same time."""

    parts = Inner(Factor, 256 // LANES)
    unusual = Fields(256 // LANES)
    key = Fields(8)


class Operands(Record):
    """Those of matrix instructions."""

    a = Inner(Factor, 2)
    """Its upper eight rows, and its lower."""
    b = Inner(Decoded, KEPT_MATRICES)


class Cluster(Record):
    """The blocks that run together. A launch without clusters has one block in each."""

    matrices = Link(lambda: Operands)
    """Only if the kernel has matrix instructions."""
    decoded = Field()
    """How many of B there have been since shared memory may have changed."""
    launch = Link(lambda: Launch)
    blocks = Link(lambda: Block)
    warps = Link(lambda: Warp)
    index = Field()
    random = Field()
    instructions = Field()
    progress = Field()
    """Counts the events that another thread could see or be waiting for."""
    work = Field()
    """Counts the slices in which a warp only computed."""
    polls = Field()
    has_turn = Field()
    """Whether it is the one cluster that may now do what other clusters can see the order of."""
    wants_turn = Field()
    last_ordered = Field()
    """`instructions` when it last used its turn."""
    in_barrier = Field()
    """Whether some of its threads have come to its barrier, and others have not."""
    fault = Inner(Fault)
    transfer_queue = Inner(Queue)
    transfers = Inner(Transfer, TRANSFER_QUEUE)


class Block(Record):
    cluster = Link(lambda: Cluster)
    warps = Link(lambda: Warp)
    rank = Field()
    id = Fields(3)
    shared = Field()
    """Where shared address 0 lies in this process."""
    extra = Field()
    live_warps = Field()
    barriers = Inner(Barrier, BARRIERS)


class Warp(Record):
    """Its sets of lanes are masks."""

    pcs = Fields(LANES, S32)
    targets = Fields(LANES, S32)
    addresses = Fields(LANES)
    """What `locate` is given, and gives."""
    launch = Link(lambda: Launch)
    cluster = Link(lambda: Cluster)
    block = Link(lambda: Block)
    index = Field()
    """In its block."""
    registers = Field()
    extra = Field()
    # What follows is zero when a block starts.
    live = Field()
    active = Field()
    """The lanes that are at `pc`, whatever its guard says."""
    pc = Field()
    blocked = Field()
    """At a barrier."""
    parked = Field()
    """At an instruction that needs other lanes too."""
    dozing = Field()
    """Done for this round, since they polled."""
    carry = Field()
    arriving = Fields(BARRIERS)
    """At each barrier, until the whole warp is there and is counted."""
    held = Fields(BARRIERS)
    voted = Field()
    votes = Field()
    ayes = Field()
    at_warp_barrier = Field()
    awaited_lanes = Field()
    in_cluster_barrier = Field()
    held_by_cluster = Field()
    loops = Field()
    """Backward jumps since the slice began."""
    polled = Field()
    slice_progress = Field()
    quiet_slices = Field()
    checkpoint = Field()
    """A hash of its state, to which an endless loop comes back."""
    copy_groups = Fields(LANES, S32)
    bulk_groups = Fields(LANES, S32)
    product_groups = Field()
    copy_queue = Inner(Queue)
    product_queue = Inner(Queue)
    # What follows is not.
    copies = Inner(Copy, COPY_QUEUE)
    products = Inner(Product, PRODUCT_QUEUE)
