"""The layouts by name, with the settings that each takes."""

import difflib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from itertools import product
from typing import Any, get_args

from zeroulp.reports.layouts import foreign, kernels
from zeroulp.reports.layouts.offsets import Request, scales_128x4
from zeroulp.reports.layouts.picture import Picture
from zeroulp.reports.layouts.settings import LONGEST_TEXT, checked_setting
from zeroulp.reports.layouts.shared_memory import shared_tile
from zeroulp.reports.text import with_params
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import NibbleOrder
from zeroulp.simulator.layouts.attention import TILE_TOKENS, paged_cache, simt_attention
from zeroulp.simulator.layouts.core import Layout
from zeroulp.simulator.layouts.cute import is_cute, parse_cute
from zeroulp.simulator.layouts.fragments import (
    MMA_TYPES,
    WGMMA_TYPES,
    Instruction,
    fragment,
    parse_instruction,
)
from zeroulp.simulator.layouts.mma import Rearrangement, ldmatrix, stmatrix, threadblock_swizzle
from zeroulp.simulator.layouts.scaled_gmma import ScaledGmma
from zeroulp.simulator.layouts.triton.encodings import Shared
from zeroulp.simulator.layouts.triton.text import is_triton, parse_triton

_ACCESS_SETTINGS = {"element_bytes": None, **asdict(Request())}
_UNSHOWN = ("addresses", "active", "memory")
"""Settings that are too long for the first note."""


@dataclass(frozen=True)
class Item:
    name: str
    about: str
    draw: Callable[..., Picture]
    """Takes the name, then the settings."""
    settings: Mapping[str, Any] = field(default_factory=dict)


def layout(name: str | Layout, /, **settings: Any) -> Picture:
    """A layout of the catalogue, one that CuTe or Triton printed, or your own.

    It prints as a table, and shows as a picture in a notebook.
    """
    item = _find(name)
    if unknown := settings.keys() - item.settings.keys():
        takes = f"it takes {', '.join(item.settings)}" if item.settings else "it takes none"
        raise InputError(f"{item.name:.60} has no setting {min(unknown)!r:.60}; {takes}")
    given = {key: checked_setting(item.settings, key, value) for key, value in settings.items()}
    picture = item.draw(item.name, **{**item.settings, **given})
    about = with_params(item.about, {key: value for key, value in given.items() if key not in _UNSHOWN}) + "."
    return replace(picture, notes=[about, *picture.notes]) if item.about else picture


@cache
def catalogue() -> dict[str, Item]:
    return {item.name: item for item in (*_instructions(), *_shared_memory(), *_kernels())}


def _find(name: object) -> Item:
    if isinstance(name, Layout):
        return Item(name.name, "", partial(foreign.own_picture, layout=name), _ACCESS_SETTINGS)
    if not isinstance(name, str):
        raise InputError(f"a layout is a name, a printed layout or a Layout, not {name!r:.60}")
    if len(name) > LONGEST_TEXT:
        raise InputError(
            f"a layout has at most {LONGEST_TEXT:,} characters; give only the lines that define it"
        )
    name = name.strip()
    if name in catalogue():
        return catalogue()[name]
    if instruction := parse_instruction(name):
        return _fragment(name, instruction)
    if is_triton(name):
        return _of_triton(name)
    if is_cute(name):
        draw = partial(foreign.cute_picture, layout=parse_cute(name))
        return Item(" ".join(name.split()), "", draw, _ACCESS_SETTINGS | {"tile": None})
    text = name[:100].lower()
    near = [known for known in catalogue() if text in known][:4]
    near = near or difflib.get_close_matches(text, catalogue())
    hint = f"did you mean {' or '.join(near)}? " if near else ""
    raise InputError(f"unknown layout {name!r:.60}; {hint}`zeroulp layout` lists them")


def _of_triton(text: str) -> Item:
    printed = parse_triton(text)
    if isinstance(printed.encoding, Shared):
        draw = partial(foreign.triton_shared_picture, printed=printed)
        return Item(printed.title, "", draw, {"shape": None, **_ACCESS_SETTINGS})
    settings = dict.fromkeys(("shape", "element_bytes", "access", "active", "memory"))
    return Item(printed.title, "", partial(foreign.triton_register_picture, printed=printed), settings)


def _plain(name: str, about: str, make: Callable[..., Layout], colour_by: str = "", **settings: Any) -> Item:
    """The item for a function that makes a `Layout` from the settings."""

    def draw(name: str, **given: Any) -> Picture:
        return kernels.of_layout(name, make(**given), colour_by)

    return Item(name, about, draw, settings)


def _fragment(name: str, instruction: Instruction) -> Item:
    layout, operand = fragment(instruction), instruction.operand
    if instruction.family == "mma":
        about = f"Fragment {operand.upper()} of mma.sync, for {instruction.dtype}"
    else:
        part = "Fragment A" if operand == "a" else "The accumulator"
        about = f"{part} of wgmma, for {instruction.dtype} and any N"
    return _plain(name, about, lambda: layout)


def _instructions() -> Iterator[Item]:
    names = [f"wgmma.m64n128k{k}.{operand}" for k, operand in product(WGMMA_TYPES, ("acc", "a"))]
    names += [f"mma.m{m}n8k{k}.{operand}" for (m, k), operand in product(MMA_TYPES, "abc")]
    for name in names:
        instruction = parse_instruction(name)
        assert instruction is not None
        yield _fragment(name, instruction)
    for move, verb in ((ldmatrix, "from"), (stmatrix, "to")):
        for count, transposed in product((1, 2, 4), (False, True)):
            make = partial(move, count, transposed)
            yield _plain(
                make().name, f"Registers {verb} rows; lane r gives row r's address", make, "register"
            )


def _shared_memory() -> Iterator[Item]:
    for width in (0, 32, 64, 128):
        name = f"smem.swizzle{width}" if width else "smem.plain"
        how = f"with the {width}-byte swizzle" if width else "row by row"
        tile = {"rows": 16, "columns": (width or 128) // 2, "element_bytes": 2, "padding_bytes": 0}
        load = {
            "swizzle": width,
            "access": "ldmatrix.x4",
            "along": "column",
            "addresses": None,
            "active": None,
        }
        yield Item(name, f"A tile in shared memory, {how}", shared_tile, tile | load)
    about = "Block scales as Blackwell takes them, in tiles of 128 × 4"
    yield Item("scales.128x4", about, scales_128x4, {"rows": 128, "columns": 8})


def _kernels() -> Iterator[Item]:
    gmma = asdict(ScaledGmma())
    about = "The accumulator of the scaled MMA's tile"
    yield _plain("scaled_gmma.acc", about, lambda **sizes: ScaledGmma(**sizes).accumulator, **gmma)
    yield Item("scaled_gmma.frag_u", "FragU: who holds the scale of A for each output", kernels.frag_u, gmma)
    about = "FragV: who holds the scale of B for each output"
    yield Item("scaled_gmma.frag_v", about, kernels.frag_v, gmma | {"tile": 1})
    for operand in "ab":
        draw = partial(kernels.descriptor_steps, operand=operand)
        yield Item(f"scaled_gmma.descriptor_{operand}", f"Descriptor steps in {operand.upper()}", draw, gmma)
    for side, about in (("writes", "Fragments into"), ("reads", "Runs of four columns out of")):
        draw, sizes = partial(kernels.epilogue, side=side), asdict(Rearrangement())
        yield Item(f"epilogue.{side}", f"{about} the epilogue's shared memory", draw, sizes)
    for order in get_args(NibbleOrder):
        draw = partial(kernels.nibbles, order=order)
        yield Item(f"nibbles.{order}", "Where 4-bit elements are packed", draw, {"elements": 16})
    for suffix, cache_kind in (("", "16-bit"), (".quantised", "quantised")):
        about = f"Decode attention's threads over one tile of a {cache_kind} cache"
        make = partial(simt_attention, quantised=bool(suffix))
        yield _plain(f"attention.simt{suffix}", about, make, head_size=128)
    about, pages = "A sequence's tokens in the paged cache", {"pages": 6, "page_tokens": TILE_TOKENS}
    yield _plain("attention.pages", about, paged_cache, "page", page_table=(4, 0, 3), **pages)
    about = "The block that takes each tile in the mma.sync kernels"
    yield _plain("grid.swizzle", about, threadblock_swizzle, "y", row_tiles=8, column_tiles=8, swizzle=2)
    about = "The FP8 GEMM's order of tiles, with clusters"
    problem = {"m": 1536, "n": 1152, "offsets": None, "tile_m": 128, "tile_n": 96}
    order = {"multicast_a": 2, "multicast_b": 1, "swizzle": 2, "raster": None}
    yield Item("schedule.v5", about, kernels.tile_order, problem | order)
