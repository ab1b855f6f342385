"""What a model says about its tensors, so that they can be read however they are stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.matrices import SCALE_BLOCK, ceil_div

HALVES = ("f16", "bf16")
FP8 = ("e4m3", "e5m2")
FP6 = ("e2m3", "e3m2")
FLOATS = ("f32", *HALVES)
ANY_OPERAND = (*FP8, *FP6, "e2m1", *HALVES, "f32")
SYMMETRIC_ZERO = 8
"""The u4 code of 0 in weights that have no zeros of their own."""
F32_SCALES = dict.fromkeys(("scale_a", "scale_b"), ("f32", "e8m0"))


class Granularity(NamedTuple):
    """How many rows of a, rows of b and elements of K share one scale. None is all of them."""

    a_rows: int | None
    b_rows: int | None
    depth: int | None
    only_format: str | None = None

    def shape(self, name: str, rows: int, k: int) -> tuple[int, int]:
        """Of `scale_a` or `scale_b`, for an operand of [rows, K]."""
        share = self.a_rows if name == "scale_a" else self.b_rows
        return ceil_div(rows, share) if share else 1, ceil_div(k, self.depth) if self.depth else 1


def block_scalings(rows: int, depth: int) -> dict[str, Granularity]:
    """For blocks of so many rows and values of k."""
    if min(rows, depth) < 1:
        raise InputError(f"block is {[rows, depth]}, but must be two counts from 1 up")
    return {
        "block": Granularity(1, rows, depth),
        "row_block": Granularity(1, 1, depth),
        "block_row": Granularity(rows, 1, depth),
    }


SCALINGS = {
    "tensor": Granularity(None, None, None),
    "row": Granularity(1, 1, None),
    **block_scalings(SCALE_BLOCK, SCALE_BLOCK),
}


@dataclass(frozen=True, eq=False)
class Storage:
    """Nothing is inferred about a tensor that is not described here."""

    formats: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The formats that tensors may have. The tensors and parameters that one key names share theirs."""
    axes: Mapping[str, int] = field(default_factory=dict)
    """How many axes a tensor has. With `offsets`, `b` and `scale_b` have one more."""
    scalings: Mapping[str, Granularity] = field(default_factory=dict)
    """The forms of `scale_a` and `scale_b`, by the names that a parameter `scaling` has for them."""
    has_heads: bool = False
    """`q`, `k`, `v` and `out` are [B, H, S, D]."""
    has_batches: bool = False
    """`a` and `b` may lead with axes of batches, and either may be a vector, as in `torch.matmul`."""
    library_takes_kn: bool = False
    """The call that is modelled takes `b` as [K, N], so a square one is as likely that as [N, K]."""
    takes_weights: bool = False
    """`b` may be 4-bit weights, with `scale_b` and `zero_b`, and no `scale_a`."""
    tiled_scales: tuple[str, ...] = ()
    """Scales that may be stored in tiles of 128×4."""
    output_advice: str = ""
    """For an output of another shape or type than the model's."""
    not_for_both: tuple[str, ...] = ()
    """Formats that the call takes for `a` or for `b`, but not for both at once."""
