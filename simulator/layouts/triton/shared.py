"""Triton's layouts of tensors in shared memory."""

from collections.abc import Sequence
from math import prod

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.banks import LINE_BYTES
from zeroulp.simulator.layouts.triton.bases import Bases, bits_of, check_order, extent_of
from zeroulp.simulator.layouts.triton.distributed import block_vectors, check_shape
from zeroulp.simulator.layouts.triton.encodings import InCluster, MmaShared, Padded, Shared, Swizzled

_LONGEST_BOX = 256
"""Of TMA, in each dimension. A longer tensor is stored as several boxes."""


def usual_shape(encoding: Shared, element_bytes: int) -> list[int]:
    """The layout's own, or else 32 rows or more, of the width that its swizzle is made for."""
    if isinstance(encoding, Swizzled):
        rank = len(encoding.order)
        check_order(encoding.order, rank)
        width = max(encoding.vec * encoding.maxPhase, LINE_BYTES // element_bytes // encoding.perPhase)
        sizes = [width, max(32, encoding.perPhase * encoding.maxPhase), *[1] * rank]
        return [sizes[encoding.order.index(dim)] for dim in range(rank)]
    if isinstance(encoding, MmaShared):
        width = 8 * (encoding.swizzlingByteWidth or LINE_BYTES) // encoding.elementBitWidth
        sizes = [*[1] * encoding.rank, 32, width][-encoding.rank :]
        return sizes[::-1] if encoding.transposed else sizes
    if isinstance(encoding, Padded) and encoding.shape:
        return encoding.shape
    return extent_of(encoding.offset or [])


def shared_offsets(encoding: Shared, shape: Sequence[int], element_bytes: int) -> Array:
    """Each element's offset, in elements. Dimensions before the layout's own count whole buffers."""
    if block_vectors(encoding) if isinstance(encoding, InCluster) else encoding.block:
        raise InputError("shared memory is drawn for one block; give its shape, and leave the cluster out")
    rank = len(usual_shape(encoding, element_bytes))
    if isinstance(encoding, MmaShared):  # its rank may go unstated
        rank = min(rank, len(shape))
    buffers, own = prod(shape[:-rank]), list(shape[-rank:])
    check_shape(own, rank)
    bases = _bases(encoding, own)
    if bases.extent != own or bases.sizes["offset"] != prod(own):
        raise InputError(f"the layout is for the shape {bases.extent}, with an offset for each element")
    offsets = np.full(own, -1)
    offsets[tuple(bases.elements("offset").T)] = np.arange(offsets.size)
    if offsets.min() < 0:
        raise InputError("the layout's bases leave some elements without an offset")
    offsets = (np.arange(buffers)[:, None] * offsets.size + offsets.ravel()).reshape(shape)
    paddings = encoding.paddings if isinstance(encoding, Padded) else []
    return np.asarray(offsets + sum(offsets // interval * padding for interval, padding in paddings))


def _bases(encoding: Shared, shape: list[int]) -> Bases:
    bases = Bases(len(shape), "offset")
    if isinstance(encoding, Swizzled):
        _swizzle_rows(bases, shape, encoding.order, encoding.vec, encoding.perPhase, encoding.maxPhase)
    elif isinstance(encoding, MmaShared):
        _boxes(bases, shape, encoding)
    elif isinstance(encoding, Padded) and encoding.offset is None:
        check_order(encoding.order, len(shape))
        bases.fit(encoding.shape or shape, "offset", encoding.order)
    else:
        bases.extend("offset", encoding.offset or [])
    return bases


def _swizzle_rows(
    bases: Bases, shape: Sequence[int], order: Sequence[int], vec: int, per_phase: int, max_phase: int
) -> None:
    """Row r has its runs of `vec` elements XORed with r // per_phase % max_phase."""
    for size in (vec, per_phase, max_phase):
        bits_of(size)
    across, *others = order
    bases.step("offset", across, shape[across])
    for down in others[:1]:
        for row in 1 << np.arange(bits_of(shape[down])):
            vector = [0] * len(shape)
            vector[down], vector[across] = int(row), int(vec * (row // per_phase % max_phase) % shape[across])
            bases.extend("offset", [vector])
    bases.fit(shape, "offset", others[1:])


def _boxes(bases: Bases, shape: list[int], encoding: MmaShared) -> None:
    """As TMA writes them: each box is as wide as the swizzle, and its rows are all its other dimensions."""
    rank, width = len(shape), encoding.swizzlingByteWidth
    if encoding.fp4Padded:
        raise InputError("fp4Padded is not drawn; without it you get the bytes with their padding")
    if encoding.transposed and rank > 2:
        raise InputError("a transposed nvmma_shared is drawn in two dimensions only; give one matrix of it")
    box, across = [min(size, _LONGEST_BOX) for size in shape], 0 if encoding.transposed else rank - 1
    if not width or rank == 1:
        bases.fit(box, "offset", reversed(range(rank)))
    else:
        box[across] = 8 * width // encoding.elementBitWidth
        rows = prod(box) // box[across]
        if shape[across] < box[across] or rows < 8:
            raise InputError(
                f"this swizzle needs at least 8 rows of {box[across]} elements; give a larger shape"
            )
        flat = Bases(2, "offset")
        vec = 128 // encoding.elementBitWidth
        _swizzle_rows(flat, (rows, box[across]), (1, 0), vec, LINE_BYTES // width, width // 16)
        for row, column in flat.vectors["offset"]:
            vector = [int(x) for x in np.unravel_index(row, box[:across] + box[across + 1 :])]
            bases.extend("offset", [[*vector[:across], column, *vector[across:]]])
    bases.fit(shape, "offset", range(rank))
