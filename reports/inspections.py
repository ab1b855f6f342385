"""What the page needs to draw a kernel's source, and who stored a tensor."""

from collections.abc import Iterator
from typing import NamedTuple

from zeroulp.conformance.results import LineRounding, Listing, Owner, OwnerWindow, Traffic
from zeroulp.reports.palette import COLOURS, EMPTY

_CELL_PIXELS, _WIDEST_PIXELS = 40, 8000


class Cell(NamedTuple):
    pixels: float
    colour: str
    label: str
    classes: str
    title: str


class Row(NamedTuple):
    number: int
    block: str
    """That of its first cell that has one."""
    cells: list[Cell]


def total(listing: Listing) -> Traffic:
    counted = [x.traffic for x in listing.lines if x.traffic]
    return Traffic(
        sum(x.wavefronts for x in counted),
        sum(x.ideal_wavefronts for x in counted),
        sum(x.sectors for x in counted),
        sum(x.ideal_sectors for x in counted),
    )


def by_format(roundings: list[LineRounding]) -> list[LineRounding]:
    """For each format the output that it moves most, the largest first."""
    largest = {x.format: x for x in sorted(roundings, key=lambda x: x.error)}
    return sorted(largest.values(), key=lambda x: -x.error)


def percent(part: float, whole: float = 1) -> int:
    return round(100 * min(max(part / whole, 0), 1)) if whole else 0


def _block(owner: Owner) -> str:
    sizes = [*(owner.block or [])]
    while len(sizes) > 1 and not sizes[-1]:
        sizes.pop()
    return ",".join(map(str, sizes))


def pixels(window: OwnerWindow) -> float:
    """The width of one element, at which the usual run has room for its label."""
    lengths = sorted(length for row in window.rows for length, _, _ in row)
    return min(_CELL_PIXELS / lengths[len(lengths) // 4], _WIDEST_PIXELS / columns(window))


def columns(window: OwnerWindow) -> int:
    return max(sum(length for length, _, _ in row) for row in window.rows)


def ruler(window: OwnerWindow) -> Iterator[tuple[int, float]]:
    """Columns to number, each with the pixels up to the next."""
    width, first = pixels(window), window.origin[1]
    step = 1 << int(2 * _CELL_PIXELS / width - 1).bit_length()
    for column in range(0, columns(window), step):
        yield first + column, round(min(step, columns(window) - column) * width, 2)


def rows(window: OwnerWindow) -> Iterator[Row]:
    width, (top, left) = pixels(window), window.origin
    for number, runs in enumerate(window.rows, top):
        column, cells, before = left, list[Cell](), None
        for length, index, is_wrong in runs:
            owner, end = window.owners[index], column + length
            is_worst = bool(window.worst and window.worst[0] == number and column <= window.worst[1] < end)
            flags = {"w": is_wrong, "worst": is_worst, "edge": bool(cells) and owner.block != before}
            title = f"[{number}, {column}{f':{end}' if length > 1 else ''}] {owner.by}"
            label, colour = "–", EMPTY
            if owner.warp is not None:
                title += f": block {_block(owner)}, warp {owner.warp}, lane {owner.lane}"
                label, colour = f"{owner.warp}·{owner.lane}", COLOURS[owner.warp % len(COLOURS)]
            classes = " ".join(name for name, holds in flags.items() if holds)
            cells.append(Cell(round(length * width, 2), colour, label, classes, title))
            column, before = end, owner.block
        blocks = (_block(window.owners[index]) for _, index, _ in runs)
        yield Row(number, next(filter(None, blocks), ""), cells)
