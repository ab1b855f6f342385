"""A matrix kernel that runs over an edge of B, or steps through it wrongly, where B is stored as [K, N]."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay
from zeroulp.conformance.families.matmul.operand_faults import DEPTHS
from zeroulp.conformance.families.matmul.overruns import past_row_ends
from zeroulp.conformance.families.matmul.subject import Multiplying, operand_rows
from zeroulp.simulator.formats import Array, bits

_STORED = "B is stored as [K, N]"
_WIDEST_TILE = 256
Beyond = Callable[[Replay, Array], Array]
"""The codes of B, as [N, K], at so many places past the end of K."""


def _next_matrix(r: Replay, past: Array) -> Array:
    b = bits(r.parts[min(r.index + 1, len(r.parts) - 1)].tensors["b"])
    return np.asarray(b.take(past, 1, mode="clip") * (r.index + 1 < len(r.parts)))


def _first_rows(r: Replay, past: Array) -> Array:
    return bits(r.whole["b"]).take(past, 1, mode="wrap")


def _last_row(r: Replay, past: Array) -> Array:
    return bits(r.whole["b"])[:, np.full_like(past, -1)]


def _past_k(depth: int, beyond: Beyond, r: Replay) -> Replay:
    a, b, extra = r.tensors["a"], r.tensors["b"], -r.whole["b"].shape[1] % depth
    more_a, more_b = (
        past_row_ends(r.whole["a"], r.rows, extra),
        beyond(r, np.arange(extra))[operand_rows("b", r)],
    )
    return r.put(
        a=np.hstack([bits(a), bits(more_a)]).view(a.dtype), b=np.hstack([bits(b), more_b]).view(b.dtype)
    )


def _at_offsets(b: Array, offsets: Array) -> Array:
    """Of the elements in memory. Zeros follow them."""
    k, n = np.divmod(offsets, len(b))
    return np.asarray((bits(b)[n, k % b.shape[1]] * (k < b.shape[1])).view(b.dtype))


def _pitched(pitch: int, r: Replay) -> Replay:
    b = r.whole["b"]
    return r.put(b=_at_offsets(b, operand_rows("b", r)[:, None] + np.arange(b.shape[1]) * pitch))


def _past_n(r: Replay) -> Replay:
    """Output (i, j) is then the kernel's (i − 1, N + j). The place of the mismatches says how far it goes."""
    b, whole = r.whole["b"], r.whole
    above = r.steps.gather(whole, np.maximum(r.rows - 1, 0), r.cols)
    offsets = len(b) + r.cols[:, None] + np.arange(b.shape[1]) * len(b)
    return r.put(**above | {"b": _at_offsets(b, offsets)})


def storage_faults(subject: Multiplying) -> Iterator[Hypothesis]:
    (n, k), block = subject.tensors["b"].shape, subject.steps.scale_depth
    followers: dict[str, Beyond] = {"B's first rows again": _first_rows, "B's last row again": _last_row}
    if len(subject.parts) > 1:
        followers = {"the next group's or batch's B": _next_matrix, **followers}
    for depth in (depth for depth in DEPTHS if k % depth and depth <= (block or depth)):
        for words, beyond in followers.items():
            text = f"{_STORED}, and K's last tile of {depth} runs on into A's next row and {words}"
            yield Hypothesis("padding_leak", text, partial(_past_k, depth, beyond))
    if n % _WIDEST_TILE and not subject.steps.gated_silu:
        text = f"{_STORED}, and the loads and stores of the last tile of columns run on into the next row"
        yield Hypothesis("ragged_edge", text, _past_n)
    for pitch in dict.fromkeys([k, *(n + -n % multiple for multiple in (8, 16, 32, 64, 128))]):
        if pitch != n:
            text = f"{_STORED}, but its rows are read {pitch} apart, not {n}"
            yield Hypothesis("permutation", text, partial(_pitched, pitch))
