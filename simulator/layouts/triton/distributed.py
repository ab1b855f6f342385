"""Triton's layouts of tensors in registers, as bases."""

from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.core import Layout
from zeroulp.simulator.layouts.triton.bases import Bases, bits_of, check_order, extent_of
from zeroulp.simulator.layouts.triton.encodings import (
    Blocked,
    Distributed,
    DotOperand,
    InCluster,
    Linear,
    Mma,
    Slice,
)

Shape = Sequence[int] | None
"""None stands for the least tensor in which nothing wraps round."""
_HOLDER = "block", "warp", "lane", "register"


def distributed_bases(encoding: Distributed, shape: Shape) -> Bases:
    match encoding:
        case Slice():
            return _slice(encoding, shape)
        case Linear():
            return _linear(encoding, shape)
        case Blocked():
            return _over_tensor(_blocked(encoding), shape, encoding.order, block_vectors(encoding))
        case Mma():
            tile = _accumulator(encoding)
            return _over_tensor(tile, shape, range(len(tile.extent))[::-1], block_vectors(encoding))
        case DotOperand():
            return _operand(encoding, shape)


def as_layout(bases: Bases) -> Layout:
    """(block, warp, lane, register) to (row, column). A lone block is left out, and rows count all
    dimensions but the last, in row-major order."""
    source = tuple((name, size) for name, size in bases.sizes.items() if name != "block" or size > 1)

    def place(*holder: Array) -> tuple[Array, Array]:
        parts = (bases.elements(name)[at] for (name, _), at in zip(source, holder, strict=True))
        index = np.ravel_multi_index(tuple(np.moveaxis(reduce(np.bitwise_xor, parts), -1, 0)), bases.extent)
        return np.divmod(index, bases.extent[-1])

    return Layout("triton", source, (("row", prod(bases.extent[:-1])), ("column", bases.extent[-1])), place)


def block_vectors(encoding: InCluster) -> list[list[int]]:
    """In units of one block's part of the tensor."""
    if not encoding.CTAsPerCGA:
        return encoding.CGALayout
    rank = len(encoding.CTAsPerCGA)
    check_order(encoding.CTAOrder, rank)
    if len(encoding.CTASplitNum) != rank:
        raise InputError("CTASplitNum must be as long as CTAsPerCGA")
    blocks = Bases(rank, "block")
    for dim in encoding.CTAOrder:
        blocks.step("block", dim, encoding.CTASplitNum[dim])
        blocks.share("block", encoding.CTAsPerCGA[dim] // encoding.CTASplitNum[dim])
    return [list(vector) for vector in blocks.vectors["block"]]


def check_shape(shape: Sequence[int], rank: int) -> None:
    if len(shape) != rank:
        raise InputError(f"the layout has {rank} dimensions, but the shape has {len(shape)}")
    for size in shape:
        bits_of(size)


def _over_tensor(tile: Bases, shape: Shape, order: Sequence[int], blocks: list[list[int]]) -> Bases:
    """Repeat one block's tile, in more registers, over that block's part of the tensor."""
    cluster = Bases(len(tile.extent), "block")
    cluster.extend("block", blocks)
    shape = shape or [size * split for size, split in zip(tile.extent, cluster.extent, strict=True)]
    check_shape(shape, len(tile.extent))
    part = [max(size // split, 1) for size, split in zip(shape, cluster.extent, strict=True)]
    tile.fit(part, "register", order)
    tile.extend("block", (np.multiply(vector, part).tolist() for vector in blocks))
    tile.fit(shape, "register", ())
    return tile


def _blocked(encoding: Blocked, k_dim: int | None = None, k: int = 1) -> Bases:
    """As an operand of a product on CUDA cores, each thread has all `k` elements along `k_dim`."""
    levels = {
        "register": encoding.sizePerThread,
        "lane": encoding.threadsPerWarp,
        "warp": encoding.warpsPerCTA,
    }
    rank = len(encoding.sizePerThread)
    if any(len(sizes) != rank for sizes in levels.values()):
        raise InputError("sizePerThread, threadsPerWarp and warpsPerCTA must be equally long")
    check_order(encoding.order, rank)
    tile = Bases(rank, *_HOLDER)
    for name, sizes in levels.items():
        for dim in encoding.order:
            if dim != k_dim:
                tile.step(name, dim, sizes[dim])
            elif name == "register":
                tile.step(name, dim, k)
            else:
                tile.share(name, sizes[dim])
    return tile


def _quads(mma: Mma, along: int, down: int, run: int) -> Bases:
    """What all fragments begin with: a lane has a run, a quad four runs, and a warp eight such lines."""
    rank = len(mma.warpsPerCTA)
    if mma.versionMajor == 2:
        is_known = rank in (2, 3) and mma.instrShape == [1, 16, 8][-rank:]
    else:
        is_known = (
            rank == 2 and len(mma.instrShape) == 3 and mma.instrShape[0] == 16 and mma.instrShape[1] >= 8
        )
    if not is_known:
        raise InputError(
            "nvidia_mma has instrShape [16, 8] or [1, 16, 8] in version 2, and [16, N, K] with two "
            "dimensions of warps in version 3"
        )
    tile = Bases(rank, *_HOLDER)
    tile.step("register", along % rank, run)
    tile.step("lane", along % rank, 4)
    tile.step("lane", down % rank, 8)
    return tile


def _add_warps(tile: Bases, mma: Mma, k_dim: int | None = None) -> None:
    """Those of a warpgroup lie one above the other, so version 3 counts down first."""
    dims = range(len(mma.warpsPerCTA))
    for dim in dims if mma.versionMajor == 3 else reversed(dims):
        if dim == k_dim:
            tile.share("warp", mma.warpsPerCTA[dim])
        else:
            tile.step("warp", dim, mma.warpsPerCTA[dim])


def _accumulator(mma: Mma) -> Bases:
    tile, last = _quads(mma, -1, -2, 2), len(mma.warpsPerCTA) - 1
    tile.step("register", last - 1, 2)
    tile.step("register", last, mma.instrShape[1] // 8 if mma.versionMajor == 3 else 1)
    _add_warps(tile, mma)
    return tile


def _operand(encoding: DotOperand, shape: Shape) -> Bases:
    parent, rank = encoding.parent, len(encoding.parent.warpsPerCTA)
    if rank < 2:
        raise InputError("the parent of a dot_op has at least two dimensions")
    if shape:
        check_shape(shape, rank)
    k_dim, other = (rank - 1, rank - 2) if encoding.opIdx == 0 else (rank - 2, rank - 1)
    blocks = [[x * (dim != k_dim) for dim, x in enumerate(vector)] for vector in block_vectors(parent)]
    if isinstance(parent, Blocked):
        if not shape:
            raise InputError("each thread holds all of K in this layout, so give the tensor's shape")
        return _over_tensor(_blocked(parent, k_dim, shape[k_dim]), shape, parent.order, blocks)
    if not encoding.kWidth or (parent.versionMajor, encoding.opIdx) == (3, 1):
        raise InputError("a dot_op of nvidia_mma needs kWidth, and in version 3 only opIdx 0 is in registers")
    tile = _quads(parent, k_dim, other, encoding.kWidth)
    tile.step("register", other, 2 if encoding.opIdx == 0 else 1)
    tile.step("register", k_dim, 2)
    _add_warps(tile, parent, k_dim)
    return _over_tensor(tile, shape, [k_dim, other, *range(rank - 2)], blocks)


def _slice(encoding: Slice, shape: Shape) -> Bases:
    """The parent, on a tensor that is 1 long in that dimension. A thread keeps no copies."""
    dim = encoding.dim
    if not shape:
        whole = distributed_bases(encoding.parent, None).extent
        shape = whole[:dim] + whole[dim + 1 :]
    if not shape or dim > len(shape):
        raise InputError(f"dim is {dim}, but a slice takes one of its parent's dimensions, and leaves others")
    parent = distributed_bases(encoding.parent, [*shape[:dim], 1, *shape[dim:]])
    sliced = Bases(len(shape), *_HOLDER)
    for name, vectors in parent.vectors.items():
        sliced.extend(name, (x[:dim] + x[dim + 1 :] for x in vectors if any(x) or name != "register"))
    return sliced


def _linear(encoding: Linear, shape: Shape) -> Bases:
    given = dict(zip(_HOLDER, (encoding.block, encoding.warp, encoding.lane, encoding.register), strict=True))
    extent = extent_of([vector for vectors in given.values() for vector in vectors])
    shape, bases = shape or encoding.shape or extent, Bases(len(extent), *_HOLDER)
    check_shape(shape, len(extent))
    for name, vectors in given.items():
        # Registers that would lie outside a smaller tensor are dropped.
        bases.extend(name, (x for x in vectors if name != "register" or np.less(x, shape).all()))
    bases.extent = extent
    moved = [int(np.flatnonzero(vector)[0]) for vector in encoding.register if any(vector)]
    bases.fit(shape, "register", dict.fromkeys([*moved, *reversed(range(len(extent)))]))
    return bases
