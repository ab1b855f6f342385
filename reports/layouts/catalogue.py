"""The layouts by name, with the settings that each takes."""

import difflib
import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from itertools import product
from typing import Any, get_args

import numpy as np

from zeroulp.reports.layouts import kernels
from zeroulp.reports.layouts.picture import Picture
from zeroulp.reports.layouts.shared_memory import shared_tile
from zeroulp.reports.text import with_params
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import NibbleOrder
from zeroulp.simulator.layouts.attention import HEAD_SIZES, TILE_TOKENS, paged_cache, simt_attention
from zeroulp.simulator.layouts.banks import Access, Along
from zeroulp.simulator.layouts.core import Layout, wgmma_accumulator
from zeroulp.simulator.layouts.mma import Rearrangement, ldmatrix, mma_fragment, stmatrix, threadblock_swizzle
from zeroulp.simulator.layouts.scaled_gmma import ScaledGmma
from zeroulp.simulator.models.parameters import Parameter

_ACCUMULATOR = re.compile(r"wgmma\.m64n([1-9]\d{0,5})k32\.acc")
_LARGEST_SETTING = 1 << 20
_LISTS = ("addresses", "offsets", "page_table")
_CHOICES = {
    "access": get_args(Access),
    "along": get_args(Along),
    "element_bytes": (1, 2, 4, 8, 16),
    "head_size": HEAD_SIZES,
    "raster": ("row", "column"),
}


@dataclass(frozen=True)
class Item:
    name: str
    about: str
    draw: Callable[..., Picture]
    """Takes the name, then the settings."""
    settings: Mapping[str, Any] = field(default_factory=dict)


def layout(name: str | Layout, /, **settings: Any) -> Picture:
    """A layout of the catalogue, or your own. It prints as a table and shows as a picture in a notebook."""
    item = _plain(name.name, "", lambda: name) if isinstance(name, Layout) else _find(name)
    if unknown := settings.keys() - item.settings.keys():
        takes = f"it takes {', '.join(item.settings)}" if item.settings else "it takes none"
        raise InputError(f"{item.name} has no setting {min(unknown)!r:.60}; {takes}")
    given = {key: _checked(item, key, value) for key, value in settings.items()}
    picture = item.draw(item.name, **{**item.settings, **given})
    about = with_params(item.about, {key: value for key, value in given.items() if key != "addresses"}) + "."
    return replace(picture, notes=[about, *picture.notes]) if item.about else picture


@cache
def catalogue() -> dict[str, Item]:
    return {item.name: item for item in (*_instructions(), *_shared_memory(), *_kernels())}


def _find(name: object) -> Item:
    if not isinstance(name, str):
        raise InputError(f"a layout is a name or a Layout, not {name!r:.60}")
    if match := _ACCUMULATOR.fullmatch(name):
        return _accumulator(int(match[1]))
    if name in catalogue():
        return catalogue()[name]
    text = name[:100].lower()
    near = [known for known in catalogue() if text in known][:4]
    near = near or difflib.get_close_matches(text, catalogue())
    hint = f"did you mean {' or '.join(near)}? " if near else ""
    raise InputError(f"unknown layout {name!r:.60}; {hint}`zeroulp layout` lists them")


def _checked(item: Item, key: str, value: Any) -> Any:
    default, choices = item.settings[key], _CHOICES.get(key, ())
    if isinstance(value, np.ndarray | range):
        value = np.asarray(value).tolist()
    may_be_list = key in _LISTS or (key == "swizzle" and "access" in item.settings)
    if may_be_list and isinstance(value, list | tuple):
        if all(isinstance(x, numbers.Integral) and abs(int(x)) <= _LARGEST_SETTING for x in value):
            return tuple(map(int, value))
    elif key not in _LISTS or value is None:
        value = Parameter(key, default, type(choices[0] if choices else default), choices).check(value)
        if isinstance(value, int) and not 0 <= value <= _LARGEST_SETTING:
            raise InputError(f"{key} is {value!r:.60}, but must be from 0 to {_LARGEST_SETTING}")
        return value
    raise InputError(f"{key} is {value!r:.60}, but must be a list of whole numbers up to {_LARGEST_SETTING}")


def _plain(name: str, about: str, make: Callable[..., Layout], colour_by: str = "", **settings: Any) -> Item:
    """The item for a function that makes a `Layout` from the settings."""

    def draw(name: str, **given: Any) -> Picture:
        return kernels.of_layout(name, make(**given), colour_by)

    return Item(name, about, draw, settings)


def _accumulator(n: int) -> Item:
    name = wgmma_accumulator(n).name
    return _plain(name, "The accumulator of wgmma, for any N from 8 to 256", lambda: wgmma_accumulator(n))


def _instructions() -> Iterator[Item]:
    yield _accumulator(128)
    for (dtype, types), operand in product((("f16", "f16 and bf16"), ("int8", "int8")), "abc"):
        make: Callable[[], Layout] = partial(mma_fragment, operand, dtype)
        yield _plain(make().name, f"Fragment {operand.upper()} of mma.sync, for {types}", make)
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
        load = {"swizzle": width, "access": "ldmatrix.x4", "along": "column", "addresses": None}
        yield Item(name, f"A tile in shared memory, {how}", shared_tile, tile | load)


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
