"""e4m3 operands with scales for 1×128 and 128×128 blocks."""

from collections.abc import Sequence

import numpy as np

from zeroulp.conformance.dumps.capture_files import load_capture
from zeroulp.conformance.inputs import DATA, Draws, special_values
from zeroulp.simulator.formats import E4M3, F32, Array, bits, round_to
from zeroulp.simulator.matrices import ceil_div
from zeroulp.simulator.models.model import Tensors


def ordinary(rows: int | Sequence[int], n: int, k: int) -> dict[str, Array]:
    """Bell-shaped operands, and a different scale for every block. A list of row counts makes groups."""
    draws, m = Draws((rows, n, k)), int(np.sum(rows))
    groups = () if isinstance(rows, int) else (len(rows),)
    x = {
        "a": round_to(draws.bell((m, k)) * 64, E4M3),
        "b": round_to(draws.bell((*groups, n, k)) * 64, E4M3),
        "scale_a": draws.floats((m, ceil_div(k, 128)), -8, -6, signed=False),
        "scale_b": draws.floats((*groups, ceil_div(n, 128), ceil_div(k, 128)), -12, -10, signed=False),
    }
    return x if isinstance(rows, int) else x | {"offsets": np.cumsum([0, *rows]).astype(np.int32)}


def outliers() -> Tensors:
    """A few channels hundreds of times the rest, beside which the tensor core cuts the small products."""
    x, draws = ordinary(48, 136, 384), Draws("outliers")
    gain = np.where(np.arange(384) % 29 == 3, 128, 0.25)
    return x | {name: round_to(draws.bell(x[name].shape) * gain, E4M3, saturate=True) for name in ("a", "b")}


def cancellation() -> Tensors:
    """Each odd block of K undoes the one before, so what is left is the rounding of each fma."""
    x = ordinary(48, 136, 512)
    for name, width in (("a", 128), ("b", 128), ("scale_a", 1), ("scale_b", 1)):
        blocks = bits(x[name]).reshape(-1, 2, 2, width)
        blocks[:, :, 1] = blocks[:, :, 0] ^ (E4M3.sign_bit if name == "a" else 0)
    return x


def ties() -> Tensors:
    """Small integers with scales of one: the odd sums from 257 to 511 lie halfway between bf16 values."""
    x, draws = ordinary(48, 136, 256), Draws("ties")
    x |= {name: round_to(draws.integers(x[name].shape, -8, 8), E4M3) for name in ("a", "b")}
    return x | {name: np.ones_like(x[name]) for name in ("scale_a", "scale_b")}


def subnormals() -> Tensors:
    """Subnormal operands, and scales that put products and results on both sides of 2^-126."""
    x, draws = ordinary(48, 136, 256), Draws("subnormals")
    x |= {name: draws.floats(x[name].shape, -9, -4, E4M3) for name in ("a", "b")}
    return x | {"scale_a": draws.floats((48, 2), -128, -117), "scale_b": draws.floats((2, 2), -1, 2)}


def specials() -> Tensors:
    """NaN and signed zeros in the operands; zero, infinite, NaN and overflowing scales."""
    x, draws = ordinary(96, 136, 256), Draws("specials")
    x |= {name: draws.sprinkle(x[name], special_values(E4M3), 600) for name in ("a", "b")}
    bits(x["a"])[::8, :128] = E4M3.sign_bit
    return x | {"scale_a": draws.sprinkle(x["scale_a"], special_values(F32), 4)}


def gpt2() -> Tensors:
    """A layer of GPT-2."""
    return load_capture(DATA / "gpt2_layer.safetensors").problem.inputs
