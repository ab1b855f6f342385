"""Layouts of the SIMT decode attention: which thread holds which token and dimension, and the paged cache."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.core import Layout

HEAD_SIZES = (64, 128, 192)
TILE_TOKENS = 64


@cache
def simt_attention(head_size: int = 128, quantised: bool = False) -> Layout:
    """(warp, lane, step, element) to (token of the tile, dimension).

    Lane 8r + j takes the tokens of row r. Of a 16-bit cache it takes run j of 8 in every 64 dimensions,
    and of a quantised one the j-th eighth of the head.
    """
    if head_size not in HEAD_SIZES:
        raise InputError(f"the head size is {head_size}, but must be 64, 128 or 192")

    def place(warp: Array, lane: Array, step: Array, element: Array) -> tuple[Array, Array]:
        row, column = np.divmod(lane, 8)
        in_runs = 64 * (element // 8) + 8 * column + element % 8
        return 16 * warp + 4 * step + row, column * (head_size // 8) + element if quantised else in_runs

    source = ("warp", 4), ("lane", 32), ("step", 4), ("element", head_size // 8)
    name = f"attention.simt.d{head_size}{'.quantised' if quantised else ''}"
    return Layout(name, source, (("token", TILE_TOKENS), ("dimension", head_size)), place)


def paged_cache(page_table: Sequence[int] | Array, pages: int, page_tokens: int = TILE_TOKENS) -> Layout:
    """A sequence's token to (page, slot) in a cache of `pages`. It has an inverse if it uses them all."""
    table = np.array(page_table)
    if table.ndim != 1 or table.dtype.kind not in "iu" or page_tokens < 1:
        raise InputError("page_table must be a list of integers, and page_tokens at least 1")
    if (outside := table[(table < 0) | (table >= pages)]).size:
        raise InputError(f"page_table holds {outside[0]}, but the cache has pages 0 to {pages - 1}")
    return Layout(
        f"attention.pages{table.tolist()}",
        (("token", len(table) * page_tokens),),
        (("page", pages), ("slot", page_tokens)),
        lambda token: (table[token // page_tokens], token % page_tokens),
    )
