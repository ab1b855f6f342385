"""Where some elements of an output lie, in words."""

import numpy as np

from zeroulp.conformance.diagnosis.place import telling
from zeroulp.conformance.diagnosis.words import listed
from zeroulp.simulator.formats import Array


def place_of(marked: Array) -> str:
    count, parts = int(np.count_nonzero(marked)), []
    nouns = ["element"] if marked.ndim == 1 else [*["slice"] * (marked.ndim - 2), "row", "column"]
    for axis, (size, noun) in enumerate(zip(marked.shape, nouns, strict=True)):
        others = tuple(x for x in range(marked.ndim) if x != axis)
        lines = np.flatnonzero(marked.any(axis=others))
        if len(lines := telling(lines, size, count) if others and size > 1 else lines) < size:
            parts.append(listed(lines, size, noun) + (f" of axis {axis}" if noun == "slice" else ""))
    if parts:
        return f"only {'; '.join(parts)}"
    if count == marked.size:
        return "every element"
    return f"all over the output, in {min(100 * count / marked.size, 99.99):.4g}% of it"
