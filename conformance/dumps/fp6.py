"""FP6 in bytes: a code in each, or four codes in three."""

from collections.abc import Mapping

from zeroulp.conformance.dumps.interpretation import Interpretation
from zeroulp.conformance.dumps.shapes import packed_axis
from zeroulp.simulator.formats import bits, unpack_fp6
from zeroulp.simulator.matrices import shape_text
from zeroulp.simulator.models.codes import as_format, exceeds_fp6


def restore_fp6(state: Interpretation, formats: Mapping[str, str]) -> None:
    """For the inputs that have these formats. Those whose values show them packed go first, and tell K."""
    too_large = {name for name in formats if exceeds_fp6(state.tensors[name])}
    for name in sorted(formats, key=lambda name: name not in too_large):
        x = stored = state.tensors[name]
        if x.ndim and (name in too_large or _fits_only_unpacked(state, name)):
            axis = packed_axis(name, state, 6)
            if x.shape[axis] % 3 == 0:
                x = unpack_fp6(bits(x).swapaxes(axis, -1), formats[name]).swapaxes(axis, -1)
                state.notes.append(
                    f"{name} is {shape_text(stored)}, read as {formats[name]} packed four in three bytes"
                )
        state.tensors[name] = as_format(name, x, formats[name])


def _fits_only_unpacked(state: Interpretation, name: str) -> bool:
    """Whether the operands agree on K once this one is unpacked, and not before."""
    a, b = state.tensors.get("a"), state.tensors.get("b")
    if a is None or b is None or not a.ndim or name not in ("a", "b"):
        return False
    k, sides = a.shape[-1], b.shape[-2:]
    layout = state.values.get("b_layout")
    sides = {"nk": sides[-1:], "kn": sides[:1]}.get(layout or "", sides)
    return k not in sides and (4 * k / 3 if name == "a" else 3 * k / 4) in sides
