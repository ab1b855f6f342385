"""Many recipes at once, on a few outputs. Those that start a chain at the same place in K share it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from zeroulp.conformance.diagnosis.replay import Window, spread
from zeroulp.conformance.families.matmul.search.recipes import Recipe
from zeroulp.conformance.families.matmul.switches import Switches
from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.models.matmul.cuts import Cut, along, k_groups_of
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.model import Tensors
from zeroulp.simulator.oracles import Oracle

_SCREEN_ELEMENTS = 1 << 19  # recipes times outputs
_LEAST_OUTPUTS, _MOST_OUTPUTS = 128, 2048
_ANY_CUT = Cut(0, 0, 0)


def _walk(
    a: Array, b: Array, core: TensorCore, count: int, next_break: Callable[[Array, int], Array], form: Oracle
) -> Iterator[tuple[Array, int, Array]]:
    """For each place in K where chains end: which of the `count` ways end one, the place, and their chains.

    `next_break(ways, place)` says where the chains that those ways start at a place end.
    """
    k, place = a.shape[1], 0
    starts, stops = np.zeros(count, np.intp), np.minimum(next_break(np.arange(count), 0), k)
    live, sums = np.zeros(1, np.intp), np.zeros((1, len(a), len(b)), np.float32)
    while place < k:
        part = slice(place, place := int(stops.min()))
        stacked = np.tile(a[:, part], (len(live), 1))
        sums = form.chain(stacked, b[:, part], sums.reshape(-1, len(b)), core).reshape(sums.shape)
        ways = np.flatnonzero(stops == place)
        yield ways, place, sums[np.searchsorted(live, starts[ways])]
        starts[ways], stops[ways] = place, np.minimum(next_break(ways, place), k)
        in_use = np.bincount(starts // core.products)[live // core.products] > 0
        live, sums = np.append(live[in_use], place), np.concatenate([sums[in_use], np.zeros_like(sums[:1])])


def _window_on(wrong: Array, size: int) -> Window:
    """Rows and columns that hold many of the marked outputs."""
    height = min(max(int(size**0.5 * 0.75), size // wrong.shape[1]), len(wrong))
    rows = np.sort(np.argsort(-wrong.sum(axis=1), kind="stable")[:height])
    marked = np.flatnonzero(wrong[rows].any(axis=0))
    cols = spread(marked, size // height)
    others = np.setdiff1d(np.arange(wrong.shape[1]), cols)
    return Window(rows, np.union1d(cols, spread(others, size // height - len(cols))))


def sample_of(product: Product, out: Array, wrong: Array, size: int) -> tuple[Tensors, Array]:
    """The tensors and the bits of about so many outputs in one group, round those marked `wrong`."""
    out, wrong = (x.reshape(-1, x.shape[-1]) for x in (out, wrong))
    ((part, _, _),) = product.shares(wrong.sum(axis=1).argmax()[None])
    window = _window_on(wrong[part.rows.start : part.rows.stop], size)
    window = Window(window.rows + part.rows.start, window.cols)
    x = product.steps.gather(part.tensors, window.rows - part.origin, product.steps.sources(window.cols))
    return x, window.of(bits(out))


def screen(
    product: Product, recipes: Sequence[Recipe], out: Array, wrong: Array, form: Oracle
) -> list[Recipe]:
    """The recipes that give the bits of a sample of `out`. The more recipes, the fewer outputs."""
    size = min(max(_SCREEN_ELEMENTS // len(recipes), _LEAST_OUTPUTS), _MOST_OUTPUTS)
    x, got = sample_of(product, out, wrong, size)
    by_walk: dict[Recipe, list[Recipe]] = {}
    for recipe in recipes:  # those that differ only in the cut or in the epilogue share a walk
        switches = recipe.switches if product.steps.scales_chains else Switches(ftz=recipe.switches.ftz)
        by_walk.setdefault(Recipe(recipe.core, _ANY_CUT, switches, *recipe[3:]), []).append(recipe)
    kept = set[Recipe]()
    for (core, _, shared, tile_k, k_groups), group in by_walk.items():
        steps = replace(product.steps, **shared._asdict(), tile_k=tile_k, k_groups=k_groups)
        cuts, which = np.unique([recipe.cut for recipe in group], axis=0, return_inverse=True)
        sums = _sums(steps, x, core, cuts, form)
        for switches in {recipe.switches for recipe in group}:
            alike = np.flatnonzero([r.switches == switches for r in group])
            steps = replace(steps, **switches._asdict())
            stored = steps.store(steps.finish(sums[which[alike]], x, form), form)
            kept.update(group[i] for i in alike[(bits(stored) == got).all(axis=(1, 2))])
    return [recipe for recipe in recipes if recipe in kept]


def _sums(steps: Gemm, x: Tensors, core: TensorCore, cuts: Array, form: Oracle) -> Array:
    """As `steps.sums`, for each row of `cuts`, which holds the fields of a `Cut`.

    A K group is walked as a K of its own, with shorter tiles.
    """
    groups = steps.k_groups
    operands = list(zip(*(_k_groups(x[side], steps) for side in "ab"), strict=True))
    k = operands[0][0].shape[1] * groups
    cuts = np.where(cuts == x["a"].shape[1], k, cuts)  # what ends with K ends with its padding

    def next_break(ways: Array, place: int) -> Array:
        return np.asarray(Cut(*cuts[ways].T).chain_end(place * groups) // groups)

    start = np.float32(0.0 if steps.scales_chains else -0.0)  # adding to -0 changes nothing
    splits = np.full((len(cuts), len(x["a"]), len(x["b"])), start)
    totals = np.full_like(splits, -0.0)
    if steps.from_zero:
        totals[Cut(*cuts.T).split_end(0) < k] = 0.0
    for ends in zip(*(_walk(a, b, core, len(cuts), next_break, form) for a, b in operands), strict=True):
        for ways, place, chains in ends:
            scales = steps.scales_at(x, place - 1) if steps.scales_chains else None
            splits[ways] = steps.promote(splits[ways], chains, scales, form)
        if len(ended := ways[Cut(*cuts[ways].T).split_end(place * groups - 1) == place * groups]):
            totals[ended], splits[ended] = form.add(totals[ended], splits[ended], ftz=steps.ftz), start
    return totals


def _k_groups(x: Array, steps: Gemm) -> list[Array]:
    if steps.k_groups == 1:
        return [x]
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % steps.tile_k)))
    return [along(padded, ks) for ks in k_groups_of(slice(0, padded.shape[1]), steps.tile_k, steps.k_groups)]
