"""The arithmetic of a product as a value, so that models and parameters which mean the same are equal."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from zeroulp.conformance.families.matmul.switches import Switches
from zeroulp.conformance.identify.space import Params
from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import F32, Array, bits, exponents, find_format, widen
from zeroulp.simulator.models.matmul.cuts import Cut
from zeroulp.simulator.models.matmul.steps import Gemm

_LONGEST_K = 1 << 16
_INNER_INTERVALS = (1024, 512, 256, 128, 64, 32)


class Recipe(NamedTuple):
    core: TensorCore
    cut: Cut
    switches: Switches
    tile_k: int = 0
    k_groups: int = 1


class Canon(NamedTuple):
    """Gives each arithmetic one recipe, for products that differ in nothing else."""

    k: int
    block_depth: int
    """Of scales that apply to each chain, or else 0."""
    is_bare: bool
    """Nothing is done to the sums."""

    def of_steps(self, core: TensorCore, steps: Gemm, switches: Switches) -> Recipe:
        k, cut = self.k, steps.cut(self.k)
        if steps.k_groups > 1:
            depth = steps.tile_k // steps.k_groups
            if k > steps.tile_k or (k <= depth and switches.ftz):
                return Recipe(core, cut, switches, steps.tile_k, steps.k_groups)
            return self.of_lengths(core, None, depth, switches)  # the groups of a lone tile are splits
        if not cut.longer_by or cut.longer_from >= k:
            return self.of_lengths(core, cut.chain_length, cut.split_length, switches)
        if cut.split_end(cut.longer_from) == k:  # how much longer the last one may be does not matter
            cut = cut._replace(longer_by=k)
        return Recipe(core, cut, switches)

    def of_lengths(
        self, core: TensorCore, promote_every: int | None, split_length: int | None, switches: Switches
    ) -> Recipe:
        """In it a chain is at most K long, and a split is K long unless the splits group the chains."""
        k, blocks = self.k, self.block_depth
        split = min(split_length or k, k)
        chain = min(promote_every or blocks or k, split)
        # A widened step ends in a float32 addition, so a chain of one such step is no break at all.
        no_break = core.products if core.widened and core.accumulator == F32 and not blocks else 0
        if chain == no_break or split - chain <= no_break:
            chain = split
        if split == chain or (k - split <= chain and split % chain == 0):
            split = split if blocks and switches.fused else k
        if split == k and (chain == no_break or k - chain <= no_break):
            chain = k
        if self.is_bare and chain == k and switches.ftz:  # there is no float32 operation to flush
            switches = switches._replace(ftz=False)
        return Recipe(core, Cut(k, chain, split), switches)


def check_length(k: int, pins: Params) -> None:
    if k > _LONGEST_K and not pins.keys() >= {"promote_every", "split_length"}:
        raise InputError(
            f"K is {k}, but its cuts are searched only up to {_LONGEST_K}; set promote_every and split_length"
        )


def cuts(k: int, step: int, blocks: int, pins: Params) -> Iterator[tuple[int | None, int | None]]:
    """Values of promote_every and split_length, the fewest chains first."""

    def axis(name: str, values: list[int]) -> list[int | None]:
        wanted = [pins[name]] if name in pins else [None, *(x for x in values if x < k)]
        return [x for x in wanted if x is None or x >= k or (x > 0 and x % step == 0)]

    lengths = list(reversed(range(step, k, step)))
    inner = axis("promote_every", [blocks >> n for n in range(1, 6)] if blocks else list(_INNER_INTERVALS))
    for split in axis("split_length", lengths):
        for interval in inner if split or blocks else axis("promote_every", lengths):
            chain = interval or blocks
            useful = not split or (chain < split and not (blocks and split % chain))
            if useful or ("split_length" in pins and (interval is None or "promote_every" in pins)):
                yield interval, split


def _may_flush(inputs: Mapping[str, Array]) -> bool:
    """Every value on the way is a multiple of the bias's last place, or of the product of the others'."""
    places = {name: min(_last_place(x), 0) for name, x in inputs.items()}
    return min(places.pop("bias", 0), sum(places.values())) < F32.min_exponent


def _last_place(x: Array) -> int:
    """The exponent of the last place of the smallest value but zero."""
    fmt = own if (own := find_format(x.dtype)) and own.signed else F32
    codes = bits(x.astype(fmt.dtype, copy=False)) & (fmt.sign_bit - 1)
    least = codes.min(initial=fmt.largest_code, where=codes > 0)
    return int(exponents(widen(np.array(least).view(fmt.dtype)), fmt)) - fmt.fraction_bits


def idle_switches(inputs: Mapping[str, Array], out: Array) -> set[str]:
    """Those that cannot change a bit of this output."""
    zeros = (widen(out) == 0).any()
    if _may_flush(inputs):
        return set() if zeros else {"plus_zero"}
    scales = [np.frexp(widen(inputs[name])) for name in ("scale_a", "scale_b") if name in inputs]
    idle = {"ftz"} if zeros and any((x <= 0).any() for x, _ in scales) else {"ftz", "plus_zero"}
    if all((np.abs(x) == 0.5).all() and (power < 32).all() for x, power in scales):  # they scale exactly
        idle |= {"scale_order", "fused", "fused_bias"}
    return idle
