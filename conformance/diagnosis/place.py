"""Where the mismatches lie: in tiles, warps, lanes and registers, or in sequences and heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from zeroulp.conformance.diagnosis.replay import Subject, Window
from zeroulp.conformance.diagnosis.search import tiles_hit
from zeroulp.conformance.diagnosis.words import listed
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.layouts.core import Layout

_ENOUGH = 16  # fewer mismatches than this share a lane or a register by chance


@dataclass(frozen=True)
class Tiles:
    """A matrix output as a kernel's threads hold it. Each group or batch starts a new row of tiles."""

    subject: Subject
    layout: Layout
    assumed: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.target[0][1], self.layout.target[1][1]

    def owner(self, at: Sequence[int]) -> str:
        *batch, row, column = at
        row += self.subject.parts[batch[0]].origin if batch else 0
        index, part = next((i, p) for i, p in enumerate(self.subject.parts) if row in p.rows)
        (i, r), (j, c) = divmod(row - part.rows.start, self.shape[0]), divmod(column, self.shape[1])
        warp, lane, register = self.layout.inverse(r, c)
        group = f"group {index}, " if len(self.subject.parts) > 1 else ""
        return f"{group}tile ({i}, {j}), warp {warp}, lane {lane}, register {register}"

    def patterns(self) -> Iterator[str]:
        subject, (height, width) = self.subject, self.shape
        masks = [subject.wrong[part.rows.start : part.rows.stop] for part in subject.parts if part.rows]
        hit = np.concatenate([tiles_hit(mask, height, width) for mask in masks])
        size = f"{height}×{width} (assumed)" if self.assumed else f"{height}×{width}"
        if hit.sum() == 1 < hit.size:
            yield f"one tile of {size}, at {tuple(np.argwhere(hit)[0].tolist())}"
        else:
            yield (
                f"{'all' if hit.all() else f'{hit.sum():,} of the'} {hit.size:,} tiles of {size}"
                if hit.size > 1
                else f"the one tile of {size}"
            )
        if np.count_nonzero(subject.wrong) < _ENOUGH:
            return
        folded, present = np.zeros((2, height, width), bool)
        for mask in masks:
            for start in range(0, len(mask), height):
                band = np.pad(mask[start : start + height], ((0, 0), (0, -subject.width % width)))
                folded[: len(band)] |= band.reshape(len(band), -1, width).any(axis=1)
                present[: len(band), : subject.width] = True
        few = []
        for (noun, count), owners in zip(self.layout.source, self.layout.inverse.table(), strict=True):
            if (
                2 * len(wrong := np.unique(owners[folded])) <= len(np.unique(owners[present]))
                and 4 * len(wrong) <= subject.wrong.sum()
            ):
                few.append(listed(wrong, count, noun))
        if few:
            yield f"within a tile, only {'; '.join(few)}"


def _telling(lines: Array, count: int, mismatches: int) -> Array:
    """The rows or columns that hold mismatches, without the gaps that mere chance would leave."""
    expected, span = count * (1 - (1 - 1 / count) ** mismatches), np.arange(lines[0], lines[-1] + 1)
    if mismatches < _ENOUGH:
        return lines
    if expected < count - 0.5 and len(lines) >= 0.8 * expected and len(span) > count / 2:
        return np.arange(count)
    return span if len(lines) >= 0.9 * len(span) else lines


def extent(subject: Subject) -> str:
    count = int(np.count_nonzero(subject.wrong))
    rows = _telling(subject.box.rows, subject.height, count) if subject.by_columns else subject.box.rows
    box = Window(rows, _telling(subject.box.cols, subject.width, count))
    if len(box.rows) < subject.height or (len(box.cols) < subject.width and subject.by_columns):
        return f"only {subject.region_words(box)}"
    share = count / subject.wrong.size
    return (
        ("every output" if subject.by_columns else "every row")
        if share == 1
        else f"all over the output, in {min(100 * share, 99.99):.4g}% of it"
    )


def is_rearranged(subject: Subject) -> bool:
    """Whether the wrong outputs hold each other's values."""
    if subject.wrong.sum() < 2:
        return False
    got, want = (np.sort(bits(x["out"])[subject.wrong]) for x in (subject.got, subject.want))
    return bool(got[0] != got[-1] and (got == want).all() and subject.got.keys() == {"out"})
