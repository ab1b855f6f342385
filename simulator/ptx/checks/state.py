"""The checks' own records, beside those of the machine."""

from enum import IntEnum, auto

from zeroulp.simulator.ptx.jit.records import Field, Fields, Inner, Link, Record
from zeroulp.simulator.ptx.jit.values import LANES, U8, U32, Value
from zeroulp.simulator.ptx.state import BARRIERS, Transfer, Warp

PAGE_SHIFT, CHUNK_SHIFT = 10, 4
PAGE, CHUNK = 1 << PAGE_SHIFT, 1 << CHUNK_SHIFT

STRONG, EQUAL, CONTESTED = 1, 2, 4
"""A stamp says who made an access and when. These are its lowest bits; its epoch, agent and cluster follow.

STRONG: it is atomic or volatile. EQUAL, among readers: it stored the bytes that were there. EQUAL, of a
writer: another has done so, unordered. CONTESTED: another has stored other bytes, unordered.
"""
FLAGS = STRONG | EQUAL | CONTESTED
EPOCH_SHIFT, AGENT_SHIFT, CLUSTER_SHIFT = 3, 27, 39
LAST_EPOCH, AGENT_MASK = (1 << AGENT_SHIFT - EPOCH_SHIFT) - 1, (1 << CLUSTER_SHIFT - AGENT_SHIFT) - 1
CLUSTER_MASK = (1 << 63 - CLUSTER_SHIFT) - 1

CHANNELS, MBARRIERS = 8, 64
"""Flags or mbarriers that share one of so many clocks order too much, which raises no alarm."""
HISTORY, SUSPECTS, PLACES = 64, 1 << 20, 1024
PC_BITS, LANE_BITS, WARP_BITS = 21, 5, 9
"""An `actor` has these fields, from the bottom, and then its cluster."""


class Agent(IntEnum):
    """What has epochs of its own. Each warp has the first four; then come the cluster's mbarriers."""

    THREADS = 0
    COPIES = auto()
    PRODUCTS = auto()
    BULK_GROUPS = auto()
    MBARRIER = auto()


class Hazard(IntEnum):
    UNWRITTEN = 1
    WRITE_THEN_READ = auto()
    READ_THEN_WRITE = auto()
    TWO_WRITES = auto()


class Varied(IntEnum):
    """The reads to which a run gives other bytes."""

    NONE = 0
    RACING = auto()
    UNWRITTEN = auto()


class Horizon(Record):
    """What is known of other clusters: no epoch above this one, and only of those with a bit here."""

    epoch = Field(U32)
    clusters = Field(U32)


class Clock(Record):
    """For each agent, the last epoch that is ordered before its owner's present."""

    seen = Inner(Horizon)
    acquired = Inner(Horizon)
    epochs = Fields(0, U32)


class Gate(Record):
    """A block's or a cluster's barrier. It has a clock of all arrivals, and one of the complete ones."""

    clocks = Field()
    is_pending = Field()
    counts_exits = Field()


class Page(Record):
    """Its cells each stand for as many bytes as its smallest access had, or for a chunk."""

    lock = Field()
    slots = Field(U32)
    """A bit for each array of readers that it uses."""
    is_used = Field(U8)
    shift = Field(U8)
    is_saved = Field(U8)
    padding = Field(U8)


class Plane(Record):
    """What is noted of a tensor, of a block's shared memory or of a warp's local memory."""

    start = Field()
    end = Field()
    number = Field()
    """The same in every run of a launch. Below 0 for shared and local memory."""
    marks = Field()
    """A bit for each unwritten byte, with the host's address for an index. 0 if it has none."""
    is_tracked = Field()
    """Whether it has cells. A tensor gets them with its first write."""
    was_skipped = Field()
    """It was read while it had none."""
    is_tensor = Field()
    base = Field()
    room = Field()
    """From `base`, in whole pages."""
    pages = Link(lambda: Page)
    cells = Field()
    """An array with the stamp of each last write, and then `slot_count` with those of reads since."""
    slot_count = Field()
    saved = Field()
    """Where a tensor's pages are copied before they change."""
    horizons = Link(lambda: Horizon)
    """What was released to each word of a tensor."""


class Finding(Record):
    key = Field()
    bytes = Field()
    """A bit for each of a chunk's."""
    hazard = Field()
    plane = Field()
    offset = Field()
    earlier = Field()
    """The stamp of the first access. Another run finds its actor."""
    later = Field()
    reader = Field()
    """Actors, or 0."""


class Site(Record):
    """One for each instruction."""

    is_varied = Field()
    lacks_acquire = Field()
    lanes_differ = Field()
    finding = Inner(Finding)
    """Its first read that was suspect."""


class Watch(Record):
    """Asks who made an access."""

    stamp = Field()
    plane = Field()
    offset = Field()
    writes = Field()
    excluded = Field()
    actor = Field()


class LaunchChecks(Record):
    planes = Link(lambda: Plane)
    """In the order of their addresses."""
    plane_count = Field()
    by_segment = Field()
    sites = Link(lambda: Site)
    suspects = Link(lambda: Finding)
    """A hash table, which the runs of a launch share."""
    released = Field()
    """For each agent of each cluster, the last epoch before a flag was set, and the last with a fence too."""
    warps = Field()
    """Of a cluster."""
    agents = Field()
    clock_bytes = Field()
    takes_tickets = Field()
    has_butterflies = Field()
    """Lanes that sum by shuffles may round differently, and yet all store the sum to one place."""
    is_probing = Field()
    varied = Field()
    fill = Field()
    branch_limit = Field()
    watch = Inner(Watch)
    # What it found.
    has_race = Field()
    has_unwritten = Field()
    has_contest = Field()
    varies_tensors = Field()
    endless = Field()
    """The actor of a branch that a varied run took far more often."""
    certain = Inner(Finding)
    """A race of an asynchronous read, which cannot be given other bytes."""


class Access(Record):
    """The one that is being noted."""

    margin = Fields(LANES)
    values = Fields(32 * LANES + CHUNK, U8)
    """What each lane stores, or what it read before that was varied."""
    hosts = Fields(LANES)
    sources = Fields(LANES)
    source_sizes = Fields(LANES)
    parts = Fields(LANES)
    staying_lanes = Fields(PLACES, U8)
    """By the low bits of an address."""
    lane = Field()
    """The one that answers for all, or -1."""
    skips_l1 = Field()
    varied_lanes = Field()
    transfer = Inner(Transfer)


class ClusterChecks(Record):
    access = Inner(Access)
    identity = Field()
    """Its part of a stamp."""
    clocks = Field()
    clock_count = Field()
    flushed = Link(lambda: Clock)
    """What lies before a fence of the whole GPU."""
    channels = Field()
    phases = Field()
    """Two clocks for each mbarrier, by parity."""
    transfers = Fields(MBARRIERS)
    """How many were started on each."""
    gate = Inner(Gate)
    branches = Field()
    most_branches = Field()
    digests = Field()
    """For each instruction, of the ways or addresses that it took: first all, then those in tensors."""


class BlockChecks(Record):
    shared = Inner(Plane)
    exited = Link(lambda: Clock)
    gates = Inner(Gate, BARRIERS)


class WarpChecks(Record):
    cluster = Link(lambda: ClusterChecks)
    clock = Link(lambda: Clock)
    number = Field()
    """In its cluster."""
    lanes = Field()
    epoch = Field()
    group = Field()
    """The lanes that run together in this epoch."""
    groups = Fields(HISTORY, U32)
    local = Inner(Plane)


def of_launch(warp: Warp) -> LaunchChecks:
    return LaunchChecks(warp.launch.extra)


def of_cluster(warp: Warp) -> ClusterChecks:
    return WarpChecks(warp.extra).cluster


def actor_of(warp: Warp, lane: Value) -> Value:
    """A thread at an instruction, as a number that is never 0."""
    thread = (warp.cluster.index << WARP_BITS | WarpChecks(warp.extra).number) << LANE_BITS | lane
    return thread << PC_BITS | warp.pc + 1
