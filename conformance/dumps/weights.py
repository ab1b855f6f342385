"""4-bit weights as checkpoints hold them: MXFP4's blocks, and words of AWQ, GPTQ or compressed-tensors."""

from typing import NamedTuple

import numpy as np

from zeroulp.conformance.dumps.interpretation import Interpretation, PackingName
from zeroulp.simulator.errors import AmbiguityError, InputError
from zeroulp.simulator.formats import E2M1, U4, Array, NibbleOrder, bits, unpack_nibbles
from zeroulp.simulator.matrices import ceil_div, shape_text
from zeroulp.simulator.models.codes import E2M1_PAIR
from zeroulp.simulator.models.storage import SYMMETRIC_ZERO

_BLOCK_BYTES, _IN_A_WORD = 16, 8


class Packing(NamedTuple):
    """Eight codes in an int32. The zeros are packed along N, in the same order."""

    is_kn: bool
    """The weights are [K, N], and the scales and zeros [G, N]."""
    along_k: bool
    order: NibbleOrder
    zero_offset: int = 0
    """What a stored zero lacks."""

    def fits(self, words: Array, k: int) -> bool:
        stored_k: int = words.shape[not self.is_kn]
        return stored_k == (ceil_div(k, _IN_A_WORD) if self.along_k else k)


PACKINGS: dict[PackingName, Packing] = {
    "awq": Packing(True, False, "interleaved"),
    "gptq": Packing(True, True, "low_first", zero_offset=1),
    "gptq_v2": Packing(True, True, "low_first"),
    "compressed_tensors": Packing(False, True, "low_first"),
}


def join_blocks(state: Interpretation) -> None:
    """Bytes [rows, K/32, 16] become rows of pairs. An `a` of that shape may be tokens, so it follows `b`."""
    for name in "ba":
        x, named = state.tensors.get(name), state.values.get(f"{name}_dtype", E2M1.name)
        if (
            x is None
            or x.shape[2:] != (_BLOCK_BYTES,)
            or x.dtype not in (np.uint8, E2M1_PAIR)
            or named != E2M1.name
        ):
            return
        state.tensors[name] = np.ascontiguousarray(x).reshape(len(x), -1).view(E2M1_PAIR)
        state.notes.append(f"{name} is {shape_text(x)}, read as blocks of 32 e2m1 codes")


def _is_words(x: Array) -> bool:
    return x.ndim == 2 and x.dtype in (np.int32, np.uint32)


def _unpacked(words: Array, axis: int, order: NibbleOrder) -> Array:
    in_bytes = np.ascontiguousarray(words.swapaxes(axis, 1), "<u4").view(np.uint8)
    return unpack_nibbles(in_bytes, U4, order).swapaxes(axis, 1)


def _packing_of(state: Interpretation, k: int) -> PackingName | None:
    """The one that is named, or that the shapes leave."""
    b, scales, zeros = (state.tensors.get(name) for name in ("b", "scale_b", "zero_b"))
    assert b is not None
    named: PackingName | None = state.values.get("b_packing")
    if named:
        if not (_is_words(b) and PACKINGS[named].fits(b, k)):
            raise InputError(f"b is {b.dtype} {shape_text(b)}, which is not how {named} packs a K of {k}")
        return named
    if not _is_words(b) or scales is None or (k in b.shape and bits(b).max(initial=0) <= U4.largest_code):
        return None
    fitting = [
        name
        for name, packing in PACKINGS.items()
        if packing.fits(b, k) and _columns(b, packing) in scales.shape
    ]
    if zeros is None or zeros.size == scales.size:  # only packed zeros differ between GPTQ's formats
        fitting = [name for name in fitting if not PACKINGS[name].zero_offset]
    if len(fitting) > 1:
        raise AmbiguityError(f"b is {shape_text(b)}, which {' and '.join(fitting)} all fit; set b_packing")
    if fitting:
        state.notes.append(f"b is {shape_text(b)}, read as {fitting[0]} packs it")
    return fitting[0] if fitting else None


def _columns(words: Array, packing: Packing) -> int:
    return int(words.shape[packing.is_kn]) * (1 if packing.along_k else _IN_A_WORD)


def unpack_words(state: Interpretation) -> None:
    """Leaves the weights as [N, K], and their scales and zeros as [N, G]."""
    tensors, k = state.tensors, (state.tensors["a"].shape or (0,))[-1]
    if (name := _packing_of(state, k)) is None:
        return
    packing = PACKINGS[name]
    by_rows = {
        x: tensors[x].T if packing.is_kn else tensors[x] for x in ("b", "scale_b", "zero_b") if x in tensors
    }
    tensors |= by_rows | {"b": _unpacked(by_rows["b"], packing.along_k, packing.order)[:, :k]}
    state.values |= {"b_dtype": U4.name, "b_layout": "nk", "scale_b_layout": "nk"}
    if (zeros := by_rows.get("zero_b")) is None or "scale_b" not in by_rows:
        return
    if _is_words(zeros) and zeros.size != by_rows["scale_b"].size:
        tensors["zero_b"] = (
            bits(_unpacked(zeros, 0, packing.order))[: len(tensors["b"])] + packing.zero_offset
        )
    elif zeros.dtype == np.int8 and not packing.is_kn:  # signed, as the codes were before they were packed
        tensors["zero_b"] = zeros.astype(np.int16) + SYMMETRIC_ZERO


def orient_groups(state: Interpretation, b_transposed: bool) -> None:
    """The weights' scales and zeros lie as `b` does, unless only the other way fits."""
    if state.tensors["b"].ndim != 2:  # the model refuses it
        return
    n, layout = len(state.tensors["b"]), state.values.get("scale_b_layout")
    for name in ("scale_b", "zero_b"):
        if (x := state.tensors.get(name)) is None or x.ndim != 2:
            continue
        if layout == "kn" if layout else x.shape[1] == n and (b_transposed or len(x) != n):
            state.tensors[name] = x.T
            if not (layout or b_transposed):
                state.notes.append(f"{name} is {shape_text(x)}, read as {shape_text(x.T)}")
