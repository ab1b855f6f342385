"""Triton's layout attributes as records. Fields have the names that its IR prints."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Size = Annotated[int, Meta(ge=1, le=1 << 20)]
Index = Annotated[int, Meta(ge=0, le=1 << 20)]
Sizes = Annotated[list[Size], Meta(min_length=1, max_length=8)]
Vectors = Annotated[list[list[Index]], Meta(max_length=24)]


class Record(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="kind"):
    pass


class InCluster(Record, frozen=True, kw_only=True):
    """How a cluster's blocks share the tensor: as vectors, or as the three lists of Triton before 3.6."""

    CGALayout: Vectors = []
    CTAsPerCGA: list[Size] = []
    CTASplitNum: list[Size] = []
    CTAOrder: list[Index] = []


class Blocked(InCluster, frozen=True, tag="blocked"):
    sizePerThread: Sizes
    threadsPerWarp: Sizes
    warpsPerCTA: Sizes
    order: list[Index]


class Mma(InCluster, frozen=True, tag="nvidia_mma"):
    versionMajor: Literal[2, 3]
    warpsPerCTA: Sizes
    instrShape: Sizes
    versionMinor: Index = 0


class DotOperand(Record, frozen=True, tag="dot_op"):
    opIdx: Literal[0, 1]
    parent: "Blocked | Mma"
    kWidth: Index = 0


class Slice(Record, frozen=True, tag="slice"):
    dim: Index
    parent: "Distributed"


class Linear(Record, frozen=True, tag="linear"):
    register: Vectors = []
    lane: Vectors = []
    warp: Vectors = []
    block: Vectors = []
    shape: Sizes | None = None


class Swizzled(InCluster, frozen=True, tag="swizzled_shared"):
    vec: Size
    perPhase: Size
    maxPhase: Size
    order: Annotated[list[Index], Meta(min_length=1, max_length=8)]


class MmaShared(InCluster, frozen=True, tag="nvmma_shared"):
    swizzlingByteWidth: Literal[0, 32, 64, 128]
    elementBitWidth: Literal[8, 16, 32, 64]
    transposed: bool = False
    fp4Padded: bool = False
    rank: Annotated[int, Meta(ge=1, le=8)] = 2


class SharedLinear(Record, frozen=True, tag="shared_linear"):
    offset: Vectors
    block: Vectors = []
    alignment: Index = 16


class Padded(Record, frozen=True, tag="padded_shared"):
    """It has either `offset`, or `order` and `shape`."""

    paddings: list[tuple[Size, Index]]
    """After every so many elements, so many are left out."""
    offset: Vectors | None = None
    block: Vectors = []
    order: list[Index] = []
    shape: Sizes | None = None


Distributed = Blocked | Mma | DotOperand | Slice | Linear
Shared = Swizzled | MmaShared | SharedLinear | Padded
Encoding = Distributed | Shared
