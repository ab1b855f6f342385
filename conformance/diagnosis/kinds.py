"""The kinds of fault that low-precision kernels are known to have. A cause's `kind` is one of them."""

from typing import Literal

Kind = Literal[
    "scale_layout",
    "scale_index",
    "stale_scale",
    "scale_misuse",
    "scale_power_of_two",
    "k_tail",
    "ragged_edge",
    "permutation",
    "flavour",
    "late_promotion",
    "rounding",
    "double_rounding",
    "range_ends",
    "integer_width",
    "narrow_partials",
    "reduction_order",
    "semaphore",
    "race",
    "padding_leak",
    "empty_split",
    "finite_infinity",
    "merge_weights",
    "length_or_head",
    "nibble_or_zero",
    "quantiser_range",
    "page_address",
    "bias_per_slice",
]

LEGAL: Kind = "reduction_order"
"""The one kind that is no bug."""
GUESSES: tuple[Kind, ...] = ("race", "page_address")
"""What is hinted at for want of anything better. A replay that comes near says more."""
LOST_WORK: tuple[Kind, ...] = ("k_tail", "semaphore")
"""In only a part of the output, these are also what a race looks like."""
