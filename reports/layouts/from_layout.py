"""Any `Layout` as a grid, and as a formula that is read off its table."""

from collections.abc import Iterator, Mapping

import numpy as np

from zeroulp.reports.layouts.grid import Grid, check_size
from zeroulp.reports.palette import COLOURS
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.core import Axes, Layout


def grid_of(layout: Layout) -> Grid:
    """The last two axes of the target are drawn, and the source holds them.

    From two axes to one, as in a swizzle, it is the other way round.
    """
    source, target = layout.source, layout.target
    if {name for name, _ in source} & {name for name, _ in target}:
        source = tuple((f"source {name}", size) for name, size in source)
    table = checked_table(layout)
    coordinates = (*np.indices(table[0].shape), *table)
    values = {name: x.ravel() for (name, _), x in zip(source + target, coordinates, strict=True)}
    if len(values) < len(coordinates):
        raise InputError(f"the axes of {layout.name} need names that differ")
    if (len(source), len(target)) == (2, 1):
        source, target = target, source
    elif len(target) == 1:
        down = "row" if "row" not in values else f"row of {target[0][0]}"
        target, values[down] = ((down, 1), *target), np.zeros_like(values[target[0][0]])
    if source[0][0] == "thread" and source[0][1] % 32 == 0 and not {"warp", "lane"} & values.keys():
        warp, lane = np.divmod(values.pop("thread"), 32)
        source = ("warp", source[0][1] // 32), ("lane", 32), *source[1:]
        values = {"warp": warp, "lane": lane} | values
    return thread_grid(target[-2:], source, values)


def thread_grid(
    axes: Axes, holder: Axes, values: Mapping[str, Array], cell: tuple[int, int] = (1, 1)
) -> Grid:
    """Coloured by warp, or within one warp by quad of lanes, or else by the holder's first coordinate."""
    names = tuple(name for name, _ in holder)
    threads = ("block", "warp", "lane"), ("warp", "lane"), names[:1]
    thread = next(leading for leading in threads if names[: len(leading)] == leading)
    colour, legend = (values["lane"] // 4, "quad") if thread == ("lane",) else (values[names[0]], names[0])
    cells = len(np.unique(values[axes[0][0]] * axes[1][1] + values[axes[1][0]]))
    colour_tells = holder[0][1] <= len(COLOURS) and cells == len(colour) and len(thread) < 3
    label = thread[-1:] if colour_tells else thread
    return Grid(axes, holder, values, thread, label, names[len(thread) :], colour, legend, cell=cell)


def formulas(layout: Layout) -> list[str]:
    """Each target coordinate that is a sum of multiples of the source's digits, in Python's notation."""
    index, found = np.indices([size for _, size in layout.source]), []
    for (name, _), table in zip(layout.target, checked_table(layout), strict=True):
        total, terms = np.zeros_like(table), []
        for axis, (source, size) in enumerate(layout.source):
            line = np.moveaxis(table, axis, 0).reshape(size, -1)[:, 0] - table.flat[0]
            for divisor, radix, step in _digits(line.tolist()):
                total += step * (index[axis] // divisor % radix)
                terms.append(_term(source, size, divisor, radix, step))
        if (total == table).all() and 0 < len(terms) <= 8:
            found.append(f"{name} = {' + '.join(terms)}")
    return found


def _term(source: str, size: int, divisor: int, radix: int, step: int) -> str:
    """`step * (source // divisor % radix)`, without the parts that do nothing."""
    digit = f"{source} // {divisor}" if divisor > 1 else source
    if divisor * radix < size:
        digit += f" % {radix}"
    if step == 1:
        return digit
    return f"{step} * {digit}" if digit == source else f"{step} * ({digit})"


def _digits(line: list[int]) -> Iterator[tuple[int, int, int]]:
    """The (divisor, radix, step) of each digit that moves the line. One lasts while its steps are equal."""
    divisor = 1
    while divisor < len(line):
        multiples = line[::divisor]
        radix = next((i for i, value in enumerate(multiples) if value != i * multiples[1]), len(multiples))
        if multiples[1]:
            yield divisor, radix, multiples[1]
        divisor *= radix


def checked_table(layout: Layout) -> list[Array]:
    if not (layout.source and layout.target):
        raise InputError(f"{layout.name} needs at least one axis in its source and one in its target")
    shape = [size for _, size in layout.source]
    check_size(*shape)
    table = [np.broadcast_to(values, shape) for values in layout.table()]
    if len(table) != len(layout.target):
        raise InputError(f"{layout.name} must return a tuple with an array for each axis of its target")
    for (axis, size), values in zip(layout.target, table, strict=True):
        if values.dtype.kind not in "iu" or values.min() < 0 or values.max() >= size:
            raise InputError(f"in {layout.name}, {axis} must come out as a whole number from 0 to {size - 1}")
    return [values.astype(np.int64) for values in table]
