"""Spare axes, b as [K, N], and attention's tensors as [B, S, H, D]."""

from collections.abc import Mapping
from math import prod

import numpy as np

from zeroulp.simulator.errors import AmbiguityError
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.models.matrices import shape_text
from zeroulp.simulator.models.storage.records import Doubt, Restored

_LAYOUT_ADVICE = "set b_layout to 'kn' if it is [K, N], as PyTorch takes it, or to 'nk'"


def _is_symmetric(x: Array) -> bool:
    """For a square matrix: whether transposing it changes nothing."""
    codes = bits(x)
    return np.array_equal(codes[..., :1, :], codes.mT[..., :1, :]) and np.array_equal(codes, codes.mT)


def drop_spare_axes(state: Restored, axes: Mapping[str, int]) -> None:
    """Axes of size 1 go, from the left. Tokens in batches, as a linear layer takes them, become rows."""
    tensors, tokens = state.tensors, None
    for name, x in tensors.items():
        if name not in axes:
            continue
        wanted, shape = axes[name] + ("offsets" in tensors and name in ("b", "scale_b")), list(x.shape)
        if wanted == 2 < x.ndim and (
            (name == "a" and "b" in axes) or (name != "b" and x.shape[:-1] == tokens)
        ):
            tokens, shape = x.shape[:-1], [prod(shape[:-1]), shape[-1]]
            if name == "a" and prod(tensors["b"].shape[:-2]) > 1 and "offsets" not in tensors:
                return  # a product for each batch, which the model will refuse
        while len(shape) > wanted and 1 in shape:
            shape.remove(1)
        if len(shape) == wanted != x.ndim:
            tensors[name] = x.reshape(shape)
            state.notes.append(f"{name} is {shape_text(x)}, read as {shape}")


def orient_heads(state: Restored) -> None:
    """The flash-attn package keeps tokens before heads. Few keys in many heads are a sign of that."""
    tensors, layout = state.tensors, state.given("qkv_layout")
    q, k = tensors["q"], tensors["k"]
    if any(tensors[name].ndim != 4 for name in "qkv"):
        return
    if layout is None and k.shape[1] > k.shape[2] > 0 and q.shape[2] % k.shape[2] == 0:
        if q.shape[1] % k.shape[1]:
            layout = "bshd"
            state.notes.append(f"q is {shape_text(q)} and k is {shape_text(k)}, read as [B, S, H, D]")
        else:
            text = (
                f"k is {shape_text(k)}, which is assumed to be [B, H, S, D] but could be [B, S, H, D]; "
                "set qkv_layout to bhsd or bshd"
            )
            state.doubts.append(Doubt(text, ({"qkv_layout": "bshd"},), needs_evidence=True))
    if layout == "bshd":
        for name in ("q", "k", "v", "out"):
            if name in tensors and tensors[name].ndim == 4:
                tensors[name] = tensors[name].swapaxes(1, 2)


def packed_axis(name: str, state: Restored) -> int:
    """Nibbles are packed along the last axis, but for a b that is [K / 2, N]."""
    b, layout = state.tensors[name], state.given("b_layout")
    if (
        name != "b"
        or b.ndim < 2
        or layout == "nk"
        or 2 * b.shape[-2:][0] not in state.tensors["a"].shape[-1:]
    ):
        return -1
    if layout is None and b.shape[-2] == b.shape[-1]:
        _square_b(state)
        return -1
    return -2


def orient_b(state: Restored, library_takes_kn: bool) -> bool:
    """Whether b was [K, N]."""
    a, b, layout = state.tensors["a"], state.tensors["b"], state.given("b_layout")
    if a.ndim < 2 or b.ndim < 2:
        return False
    if layout is None and b.shape[-2] == a.shape[-1] > 1 and b.shape[-1] == a.shape[-1]:
        _square_b(state, library_takes_kn)
    elif layout is None and b.shape[-2] == a.shape[-1] != b.shape[-1]:
        layout = "kn"
        state.notes.append(f"b is {shape_text(b)}, read as [K, N]")
    if layout == "kn":
        state.tensors["b"] = b.mT
    return bool(layout == "kn")


def _square_b(state: Restored, library_takes_kn: bool = False) -> None:
    b = state.tensors["b"]
    if _is_symmetric(b):
        return
    if abs(b.strides[-2]) < abs(b.strides[-1]):
        raise AmbiguityError(
            f"b is square and a transposed view, so its shape does not tell [N, K] from [K, N]; "
            f"{_LAYOUT_ADVICE}"
        )
    text = f"b is square, so its shape does not tell [N, K] from [K, N]; {_LAYOUT_ADVICE}"
    others = ({"b_layout": "kn"},)
    state.doubts.append(Doubt(text, others, needs_evidence=True, needs_setting=library_takes_kn))
