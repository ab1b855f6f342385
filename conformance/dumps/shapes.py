"""Spare axes, b as [K, N], and attention's tensors as [B, S, H, D]."""

from math import prod

import numpy as np

from zeroulp.conformance.dumps.interpretation import Assumption, Interpretation, Support
from zeroulp.simulator.errors import AmbiguityError
from zeroulp.simulator.formats import bits
from zeroulp.simulator.matrices import shape_text
from zeroulp.simulator.models.storage import Storage


def vectors_as_matrices(state: Interpretation) -> None:
    """A vector is one row of a, or gives one column of the output."""
    tensors = state.tensors
    if tensors["b"].ndim == 1 and "out" in tensors and tensors["out"].shape == tensors["a"].shape[:-1]:
        tensors["out"] = tensors["out"][..., None]
    for name in "ab":
        if (x := tensors[name]).ndim == 1:
            is_column = name == "b" and state.values.get("b_layout") == "kn"
            tensors[name] = matrix = x[:, None] if is_column else x[None]
            state.notes.append(f"{name} is {shape_text(x)}, read as {shape_text(matrix)}")


def _has_a_b_for_each_batch(state: Interpretation) -> bool:
    """A convolution's weights [N, K, 1, 1] are one matrix."""
    a, b = state.tensors["a"], state.tensors["b"]
    return a.ndim > 0 and prod(b.shape[:-2]) != 1 and a.shape[-1] in b.shape[-2:]


def drop_spare_axes(state: Interpretation, storage: Storage) -> None:
    """Axes of size 1 go, from the left. Tokens in batches, as a linear layer takes them, become rows."""
    tensors, axes, tokens = state.tensors, storage.axes, None
    if storage.has_batches and _has_a_b_for_each_batch(state):
        axes = {name: count for name, count in axes.items() if name not in ("a", "b")}
    for name, x in tensors.items():
        if name not in axes:
            continue
        wanted, shape = axes[name], list(x.shape)
        if "offsets" in tensors and name in ("b", "scale_b"):
            wanted += 1
        has_tokens = (name == "a" and "b" in axes) or (name != "b" and x.shape[:-1] == tokens)
        if has_tokens and wanted == 2 < x.ndim:
            tokens, shape = x.shape[:-1], [prod(shape[:-1]), shape[-1]]
            if name == "a" and prod(tensors["b"].shape[:-2]) > 1 and "offsets" not in tensors:
                return  # a product for each batch
        while len(shape) > wanted and 1 in shape:
            shape.remove(1)
        if len(shape) == wanted != x.ndim:
            tensors[name] = x.reshape(shape)
            state.notes.append(f"{name} is {shape_text(x)}, read as {shape}")


def orient_heads(state: Interpretation) -> None:
    """The flash-attn package keeps tokens before heads. Few keys in many heads are a sign of that."""
    tensors, layout = state.tensors, state.values.get("qkv_layout")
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
            state.assumptions.append(Assumption(text, "qkv_layout", ("bshd",), Support.NEEDS_OUTPUT))
    if layout == "bshd":
        for name in ("q", "k", "v", "out"):
            if name in tensors and tensors[name].ndim == 4:
                tensors[name] = tensors[name].swapaxes(1, 2)


def packed_axis(name: str, state: Interpretation, width_bits: int) -> int:
    """Codes are packed along the last axis, but for a b that is [K, N]."""
    b, layout = state.tensors[name], state.values.get("b_layout")
    if name != "b" or b.ndim < 2 or layout == "nk":
        return -1
    if state.tensors["a"].shape[-1:] != (8 * b.shape[-2] / width_bits,):
        return -1
    if layout is None and b.shape[-2] == b.shape[-1]:
        _assume_nk(state, Support.NEEDS_OUTPUT)
        return -1
    return -2


def orient_b(state: Interpretation, library_takes_kn: bool) -> bool:
    """Transpose a b that is stored as [K, N], and tell whether it was."""
    a, b, layout = state.tensors["a"], state.tensors["b"], state.values.get("b_layout")
    if a.ndim < 2 or b.ndim < 2:
        return False
    if layout is None and b.shape[-2] == b.shape[-1] == a.shape[-1] > 1:
        _assume_nk(state, Support.NEEDS_SETTING if library_takes_kn else Support.NEEDS_OUTPUT)
    elif layout is None and b.shape[-2] == a.shape[-1] != b.shape[-1]:
        layout = "kn"
        state.notes.append(f"b is {shape_text(b)}, read as [K, N]")
    if layout == "kn":
        state.tensors["b"] = b.mT
    return bool(layout == "kn")


def _assume_nk(state: Interpretation, support: Support) -> None:
    """Take a square b as it is stored, unless its strides speak against that."""
    b = state.tensors["b"]
    codes = bits(b)
    if np.array_equal(codes[..., :1, :], codes.mT[..., :1, :]) and np.array_equal(codes, codes.mT):
        return  # it is symmetric; the first row alone rules most matrices out
    advice = (
        "so its shape does not tell [N, K] from [K, N]; "
        "set b_layout to 'kn' if it is [K, N], as PyTorch takes it, or to 'nk'"
    )
    if abs(b.strides[-2]) < abs(b.strides[-1]):
        raise AmbiguityError(f"b is square and a transposed view, {advice}")
    state.assumptions.append(Assumption(f"b is square, {advice}", "b_layout", ("kn",), support))
