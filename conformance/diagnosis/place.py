"""Where the mismatches lie: in rows and columns, regions, tiles, warps, lanes and registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from zeroulp.conformance.diagnosis.replay import Subject, Window
from zeroulp.conformance.diagnosis.words import has_pattern, listed
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.layouts.core import Layout

_ENOUGH = 16  # fewer mismatches than this share a lane or a register by chance
_LEAST_IN_A_REGION = 8  # fewer mismatches than this mark out no part of the output
_TILES = ((128, 256), (128, 128), (64, 128), (64, 64), (32, 32), (16, 8))


def tiles_hit(wrong: Array, height: int, width: int) -> Array:
    """Whether each tile holds a mismatch."""
    rows = np.logical_or.reduceat(wrong, np.arange(0, wrong.shape[1], width), axis=1)
    return np.asarray(np.logical_or.reduceat(rows, np.arange(0, len(wrong), height), axis=0))


@dataclass(frozen=True)
class Tiles:
    """A matrix output as a kernel's threads hold it. Each group or batch starts a new row of tiles."""

    subject: Subject
    layout: Layout
    assumed: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.target[0][1], self.layout.target[1][1]

    def owner(self, index: Sequence[int]) -> str:
        *batch, row, column = index
        row += self.subject.parts[batch[0]].origin if batch else 0
        number, part = next((i, p) for i, p in enumerate(self.subject.parts) if row in p.rows)
        (i, r), (j, c) = divmod(row - part.rows.start, self.shape[0]), divmod(column, self.shape[1])
        warp, lane, register = self.layout.inverse(r, c)
        group = f"group {number}, " if len(self.subject.parts) > 1 else ""
        return f"{group}tile ({i}, {j}), warp {warp}, lane {lane}, register {register}"

    def patterns(self) -> Iterator[str]:
        subject, (height, width) = self.subject, self.shape
        masks = [subject.wrong[part.rows.start : part.rows.stop] for part in subject.parts if part.rows]
        hit = np.concatenate([tiles_hit(mask, height, width) for mask in masks])
        size = f"{height}×{width} (assumed)" if self.assumed else f"{height}×{width}"
        if hit.sum() == 1 < hit.size:
            yield f"one tile of {size}, at {tuple(np.argwhere(hit)[0].tolist())}"
        elif hit.size == 1:
            yield f"the one tile of {size}"
        else:
            how_many = "all" if hit.all() else f"{hit.sum():,} of the"
            yield f"{how_many} {hit.size:,} tiles of {size}"
        if few := "; ".join(self._few_owners(masks)):
            yield f"within a tile, only {few}"

    def _few_owners(self, masks: list[Array]) -> Iterator[str]:
        """The warps, lanes or registers that hold all the mismatches, if they are at most half."""
        (height, width), mismatches = self.shape, np.count_nonzero(self.subject.wrong)
        if mismatches < _ENOUGH:
            return
        folded, present = np.zeros((2, height, width), bool)
        for mask in masks:
            for start in range(0, len(mask), height):
                band = np.pad(mask[start : start + height], ((0, 0), (0, -self.subject.width % width)))
                folded[: len(band)] |= band.reshape(len(band), -1, width).any(axis=1)
                present[: len(band), : self.subject.width] = True
        for (noun, count), owners in zip(self.layout.source, self.layout.inverse.table(), strict=True):
            wrong = np.unique(owners[folded])
            if 2 * len(wrong) <= len(np.unique(owners[present])) and 4 * len(wrong) <= mismatches:
                yield listed(wrong, count, noun)


@dataclass(frozen=True)
class Region:
    """Where a fault acts: everywhere, or only in a part of the output that holds every mismatch."""

    window: Window
    words: str = ""
    tiles: Array | None = None
    tile: tuple[int, int] = (1, 1)

    def covers(self, window: Window) -> Array:
        if self.tiles is not None:
            return Window(window.rows // self.tile[0], window.cols // self.tile[1]).of(self.tiles)
        return np.isin(window.rows, self.window.rows)[:, None] & np.isin(window.cols, self.window.cols)


def regions(subject: Subject, tile: tuple[int, int] | None) -> Iterator[Region]:
    """The whole output, then the rows and columns that hold mismatches, then tiles of several sizes."""
    yield Region(subject.everywhere)
    mismatches = np.count_nonzero(subject.wrong)
    if not _LEAST_IN_A_REGION <= mismatches < subject.wrong.size:
        return

    def filled(lines: Array, count: int, across: Array) -> Array:
        """Scattered lines count as a place only if each is long and mostly wrong. Else their span does."""
        dense = len(across) >= _LEAST_IN_A_REGION and 2 * mismatches > len(lines) * len(across)
        return lines if dense or has_pattern(lines, count) else np.arange(lines[0], lines[-1] + 1)

    rows, cols = subject.box.rows, (subject.box if subject.by_columns else subject.everywhere).cols
    box = Window(filled(rows, subject.height, cols), filled(cols, subject.width, rows))
    if len(box.rows) * len(box.cols) < subject.wrong.size:
        yield Region(box, f", but only in {subject.region_words(box)}")
    for height, width in dict.fromkeys((tile, *_TILES) if tile else ()):
        hit = tiles_hit(subject.wrong, height, width)
        if 1 < hit.sum() < hit.size:
            rows = np.flatnonzero(hit.any(axis=1).repeat(height)[: subject.height])
            cols = np.flatnonzero(hit.any(axis=0).repeat(width)[: subject.width])
            words = f", but only in {hit.sum()} of the {hit.size} tiles of {height}×{width}"
            yield Region(Window(rows, cols), words, hit, (height, width))


def telling(lines: Array, count: int, mismatches: int) -> Array:
    """The rows or columns that hold mismatches, without the gaps that mere chance would leave."""
    expected, span = count * (1 - (1 - 1 / count) ** mismatches), np.arange(lines[0], lines[-1] + 1)
    if mismatches < _ENOUGH:
        return lines
    if expected < count - 0.5 and len(lines) >= 0.8 * expected and len(span) > count / 2:
        return np.arange(count)
    return span if len(lines) >= 0.9 * len(span) else lines


def extent(subject: Subject) -> str:
    count = int(np.count_nonzero(subject.wrong))
    rows = telling(subject.box.rows, subject.height, count) if subject.by_columns else subject.box.rows
    box = Window(rows, telling(subject.box.cols, subject.width, count))
    if len(box.rows) < subject.height or (len(box.cols) < subject.width and subject.by_columns):
        return f"only {subject.region_words(box)}"
    if count == subject.wrong.size:
        return "every output" if subject.by_columns else "every row"
    return f"all over the output, in {min(100 * (count / subject.wrong.size), 99.99):.4g}% of it"


def is_rearranged(subject: Subject) -> bool:
    """Whether the wrong outputs hold each other's values."""
    if subject.wrong.sum() < 2:
        return False
    got, want = (np.sort(bits(x["out"])[subject.wrong]) for x in (subject.got, subject.want))
    return bool(got[0] != got[-1] and (got == want).all() and subject.got.keys() == {"out"})
