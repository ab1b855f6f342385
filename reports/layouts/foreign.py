"""Pictures of layouts from outside the catalogue: CuTe's, Triton's, and a user's own."""

from dataclasses import replace
from typing import Any

import numpy as np

from zeroulp.reports.layouts.from_layout import checked_table, formulas
from zeroulp.reports.layouts.grid import check_size
from zeroulp.reports.layouts.kernels import of_layout
from zeroulp.reports.layouts.offsets import Request, tile_picture
from zeroulp.reports.layouts.picture import Picture
from zeroulp.reports.layouts.shared_memory import cycles_grid, describe_access
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.accesses import LANES, find_access
from zeroulp.simulator.layouts.banks import BankConflicts, bank_conflicts, piece_addresses
from zeroulp.simulator.layouts.core import Layout
from zeroulp.simulator.layouts.cute import CuteLayout, is_cute, parse_cute
from zeroulp.simulator.layouts.triton.distributed import as_layout, distributed_bases
from zeroulp.simulator.layouts.triton.encodings import Distributed, MmaShared, Shared
from zeroulp.simulator.layouts.triton.shared import shared_offsets, usual_shape
from zeroulp.simulator.layouts.triton.text import Printed, is_triton, parse_triton

_USUAL_ELEMENT_BYTES = 2
_ADDED_FACTS = {"offset", "address", "line", "bank"}
Shape = tuple[int, ...]


def cute_picture(
    name: str, layout: CuteLayout, element_bytes: int | None, tile: Shape | None, **request: Any
) -> Picture:
    check_size(*layout.shape)
    if tile is not None:
        if len(tile) != 2 or Request(**request) != Request():
            raise InputError("tile is rows,columns, and makes this a layout of threads, which has no access")
        check_size(*tile)
        return of_layout(name, layout.over_tile(*tile))
    size = _element_bytes(element_bytes, layout.element_bytes)
    picture, modes = tile_picture(name, layout.offsets(), size, Request(**request)), layout.inner.sizes
    if len(modes) > 2:
        return picture.noting(f"Columns count the modes of sizes {_times(modes[1:])}, the first fastest.")
    return picture


def triton_shared_picture(
    name: str, printed: Printed, shape: Shape | None, element_bytes: int | None, **request: Any
) -> Picture:
    size = _element_bytes(element_bytes, _stated_bytes(printed))
    offsets = _triton_offsets(printed, shape, size)
    picture = tile_picture(name, offsets.reshape(-1, offsets.shape[-1]), size, Request(**request))
    return picture.noting(_describe_shape(offsets.shape, is_given=bool(shape or printed.shape)))


def triton_register_picture(
    name: str,
    printed: Printed,
    shape: Shape | None,
    element_bytes: int | None,
    access: str | None,
    active: Shape | None,
    memory: str | None,
) -> Picture:
    assert isinstance(printed.encoding, Distributed)
    bases = distributed_bases(printed.encoding, shape or printed.shape)
    check_size(*bases.sizes.values())
    check_size(*bases.extent)
    layout = as_layout(bases)
    picture = of_layout(name, layout).noting(
        _describe_shape(bases.extent, is_given=bool(shape or printed.shape))
    )
    if access is None:
        if memory is not None or active is not None:
            raise InputError("memory and active describe an access; set access too, such as st16")
        return picture
    offsets, size = _memory(memory, tuple(bases.extent), element_bytes, printed.element_bytes)
    served = _first_access(layout, offsets, size, access, active)
    where = "a row-major tile" if memory is None else "that memory"
    pattern = f"warp 0 moving its first {size}-byte elements in {where}"
    return _with_access(picture, served, pattern, size)


def own_picture(name: str, layout: Layout, element_bytes: int | None, **settings: Any) -> Picture:
    """With any setting, the layout's one result is an offset in shared memory."""
    request, size = Request(**settings), element_bytes or 1
    if element_bytes is None and request == Request():
        return of_layout(name, layout)
    table, names = checked_table(layout), [axis for axis, _ in layout.source]
    if len(table) != 1 or len(names) > 2:
        raise InputError(f"for conflicts, {layout.name} must map (row, column), or a lane, to one offset")
    if len(names) == 2:
        is_usable = len(set(names) - _ADDED_FACTS) == 2
        picture = tile_picture(
            name, table[0], size, request, (names[0], names[1]) if is_usable else ("row", "column")
        )
        return picture.noting(*formulas(layout))
    if request.along or request.addresses:
        raise InputError(f"{layout.name} gives each lane's offset itself, so leave out along and addresses")
    served = bank_conflicts(table[0][:LANES] * size, request.access or "ld4", request.active)
    return _with_access(
        of_layout(name, layout), served, f"each lane at its offset, in {size}-byte elements", size
    )


def _with_access(picture: Picture, served: BankConflicts, pattern: str, element_bytes: int) -> Picture:
    """The cycles light up with the lane of the first grid, in its first warp."""
    first, cycles = picture.grids[0], cycles_grid(served, element_bytes)
    if first.thread[-1] == "lane":
        zeros = dict.fromkeys(first.thread[:-1], np.zeros_like(cycles.colour))
        cycles = replace(cycles, values={**zeros, **cycles.values}, thread=first.thread)
    return Picture(picture.name, [*describe_access(served, pattern), *picture.notes], [first, cycles], served)


def _first_access(
    layout: Layout, offsets: Array, element_bytes: int, access: str, active: Shape | None
) -> BankConflicts:
    kind, sizes = find_access(access), dict(layout.source)
    run = max(kind.width_bytes // element_bytes, 1)
    if kind.moves_matrices:
        raise InputError(
            f"{kind.name} takes the addresses of rows; count it on the layout of the memory alone"
        )
    if sizes["lane"] != LANES or sizes["register"] < run:
        raise InputError(
            f"{kind.name} needs {LANES} lanes with {run} elements each, but there are {sizes['lane']} "
            f"with {sizes['register']}; change the access or the shape"
        )
    first_warp = [0] * (len(sizes) - 2)
    pieces = offsets[layout(*first_warp, np.arange(LANES)[:, None], np.arange(run))]
    return bank_conflicts(piece_addresses(pieces, element_bytes, kind), kind.name, active)


def _memory(text: str | None, shape: Shape, given_bytes: int | None, stated: int | None) -> tuple[Array, int]:
    """The offset of each element of a tensor, as [row, column], and the bytes of one."""
    if text is None:
        offsets, size = np.arange(np.prod(shape)).reshape(shape), _element_bytes(given_bytes, stated)
    elif is_triton(text):
        printed = parse_triton(text)
        size = _element_bytes(given_bytes or stated, _stated_bytes(printed))
        offsets = _triton_offsets(printed, printed.shape or shape, size)
    elif is_cute(text):
        check_size(*(cute := parse_cute(text)).shape)
        offsets, size = cute.offsets(), _element_bytes(given_bytes or stated, cute.element_bytes)
    else:
        raise InputError(f"memory is {text!r:.60}, but must be a layout as CuTe or Triton prints it")
    if offsets.size != np.prod(shape) or offsets.shape[-1] != shape[-1]:
        raise InputError(
            f"the memory is {_times(offsets.shape)}, but the tensor is {_times(shape)}; set shape"
        )
    return offsets.reshape(-1, shape[-1]), size


def _triton_offsets(printed: Printed, shape: Shape | None, element_bytes: int) -> Array:
    if not isinstance(printed.encoding, Shared):
        raise InputError("memory must be a layout of shared memory, such as #ttg.swizzled_shared<{…}>")
    sizes = shape or printed.shape or usual_shape(printed.encoding, element_bytes)
    check_size(*sizes)
    return shared_offsets(printed.encoding, sizes, element_bytes)


def _stated_bytes(printed: Printed) -> int | None:
    encoding = printed.encoding
    return encoding.elementBitWidth // 8 if isinstance(encoding, MmaShared) else printed.element_bytes


def _element_bytes(given: int | None, stated: int | None) -> int:
    if given and stated and given != stated:
        raise InputError(
            f"elements are given as {given} bytes, but the layout is for {stated}; make them agree"
        )
    return given or stated or _USUAL_ELEMENT_BYTES


def _describe_shape(shape: Shape | list[int], *, is_given: bool) -> str:
    text = f"The tensor is {_times(shape)}" + ("." if is_given else "; set shape for another.")
    return f"{text} Rows count all dimensions but the last, in row-major order." if len(shape) > 2 else text


def _times(sizes: Shape | list[int]) -> str:
    return " × ".join(map(str, sizes))
