"""The recipes of a matrix product: tensor core, cut of K, order of scales, fusion and flushing."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.families.matmul.search.chains import screen
from zeroulp.conformance.families.matmul.search.cores import (
    Cores,
    arithmetic,
    cores_for,
    describe,
    proof_cost,
)
from zeroulp.conformance.families.matmul.search.libraries import library_spaces
from zeroulp.conformance.families.matmul.search.recipes import (
    Canon,
    Recipe,
    check_length,
    cuts,
    idle_switches,
)
from zeroulp.conformance.families.matmul.switches import SWITCH_WORDS, Switches, has_epilogue, open_switches
from zeroulp.conformance.identify.space import (
    Params,
    SearchSpace,
    Spelling,
    complexity,
    grid,
    with_typed_outputs,
)
from zeroulp.conformance.identify.variants import listed_space, variants
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import ceil_div
from zeroulp.simulator.models.matmul import gemm
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.oracles import Oracle

_PROBING = "zeroulp.identify(function, ...) builds inputs that do."
_SEARCHED_FIELDS = (
    "weights",  # not searched, but made anew with each plan
    *("arch", "instruction", "accumulator", "promote_every", "split_length", "splits", "tile_k", "k_groups"),
    *Switches._fields,
)


def _product_of(problem: Problem) -> Product:
    plan: Product = problem.plan
    return plan


def dot_spaces(capture: Capture, pins: Params, oracle: Oracle) -> Iterator[SearchSpace]:
    cores = cores_for(capture.problem, pins, lambda problem: problem.plan.product)
    yield _with_cores(listed_space(capture, pins, oracle, cores), cores)


def _with_cores(space: SearchSpace, cores: Cores) -> SearchSpace:
    return replace(space, searched=[describe(cores), *space.searched]) if cores else space


def product_spaces(
    capture: Capture, pins: Params, oracle: Oracle, *, any_input: bool = False
) -> list[SearchSpace]:
    """Switches that cannot change this capture's bits keep their defaults, unless `any_input` may follow."""
    problem, cores = capture.problem, cores_for(capture.problem, pins, _product_of)
    if not cores or any(core.kind for core in cores):  # it has no chains to cut
        return [_with_cores(listed_space(capture, pins, oracle, cores), cores)]
    first = next(iter(cores.values()))[0]
    if not (k := _product_of(problem.with_params(**first)).k):
        raise InputError("its tensors are empty, so there is nothing to reproduce")
    if problem.model is gemm.MODEL:
        check_length(k, pins)
        return [_Kin(capture, first, pins, oracle, any_input).general_space(cores)]
    return _listed_spaces(capture, cores, pins, oracle, any_input) + library_spaces(capture, pins, oracle)


def _listed_spaces(
    capture: Capture, cores: Cores, pins: Params, oracle: Oracle, any_input: bool
) -> list[SearchSpace]:
    """Of the variants that the model lists, each read off its plan. Those of one kin share a space."""
    kins: dict[Hashable, tuple[_Kin, dict[Recipe, list[Spelling]]]] = {}
    refusals, name = [], capture.problem.model.name
    for choosing in cores.values():
        for params in variants(capture.problem.with_params(**choosing[0]), pins):
            try:
                product = _product_of(capture.problem.with_params(**choosing[0], **params))
                if not product.steps.is_plain:
                    continue
                if (kin := _kin(product)) not in kins:
                    kins[kin] = _Kin(capture, {**choosing[0], **params}, pins, oracle, any_input), {}
            except InputError as error:
                refusals.append(error)
                continue
            shared, spellings = kins[kin]
            spellings.setdefault(shared.recipe(product), [(name, {**x, **params}) for x in choosing])
    if refusals and not kins:
        raise refusals[0]
    searched = [describe(cores), *(name for name in capture.problem.model.searched if name not in pins)]
    return [
        shared.space(sorted(found, key=lambda x: complexity(found[x][0])), partial(_listed, found), searched)
        for shared, found in kins.values()
    ]


def _listed(spellings: dict[Recipe, list[Spelling]], recipe: Recipe) -> list[Spelling]:
    return spellings.get(recipe, [])


def _kin(product: Product) -> Hashable:
    """All of a product that its recipe leaves open."""
    choices = [value for name, value in vars(product.steps).items() if name not in _SEARCHED_FIELDS]
    return *choices, *((name, x.dtype, x.shape) for name, x in product.tensors.items())


class _Kin:
    """The products on one capture that differ from that with `params` only in their recipe."""

    def __init__(
        self, capture: Capture, params: Params, pins: Params, oracle: Oracle, any_input: bool
    ) -> None:
        self.capture, self.pins, self.oracle = with_typed_outputs(capture, [params], oracle), pins, oracle
        self.product = _product_of(capture.problem.with_params(**params))
        steps, x = self.product.steps, self.product.operands
        self.canon = Canon(
            self.product.k, steps.chain_scale_depth, not (steps.scaling or has_epilogue(steps, x))
        )
        has_stages = steps.alpha != 1 or steps.gated_silu or x.keys() & {"c", "scale_bias"}
        factors = {name: x[name] for name in x.keys() - {"indices"}}
        idle = set() if any_input or has_stages else idle_switches(factors, self.capture.outputs["out"])
        self.idle = [name for name in open_switches(steps, x) if name in idle - pins.keys()]
        self.varied = [name for name in open_switches(steps, x) if name not in self.idle]
        self.may_underflow = not any_input and "ftz" not in self.idle

    def recipe(self, product: Product) -> Recipe:
        core, switches = arithmetic(product), {name: getattr(product.steps, name) for name in self.varied}
        assert core
        return self.canon.of_steps(core, product.steps, Switches(**switches))

    def space(
        self, recipes: Sequence[Recipe], spell: Callable[[Recipe], list[Spelling]], searched: list[str]
    ) -> SearchSpace:
        unseen = ", ".join(name for name in self.idle if name != "plus_zero")
        wider = "" if self.product.steps.out_dtype == "f32" else "A float32 output may, and "
        return SearchSpace(
            self.capture,
            recipes,
            spell,
            [self.capture.problem.model.name],
            searched,
            self._screen,
            self._cost,
            [f"These inputs cannot show {unseen}: every value gives the same bits."] if unseen else [],
            f"This dump cannot tell them apart. {wider}{_PROBING}",
            _kin(self.product),
        )

    def _screen(self, recipes: Sequence[Recipe], capture: Capture, wrong: Array) -> list[Recipe]:
        is_own = capture.problem.inputs is self.capture.problem.inputs
        product = self.product if is_own else replace(self.product, tensors=capture.problem.plan.tensors)
        return screen(product, recipes, capture.outputs["out"], wrong, self.oracle)

    def _cost(self, recipe: Recipe) -> float:
        (*rows, n), cut = self.product.shape, recipe.cut
        chains = ceil_div(cut.k, cut.split_length) * ceil_div(cut.split_length, cut.chain_length)
        return proof_cost(recipe.core, prod(rows), n, cut.k, chains * recipe.k_groups)

    def general_space(self, cores: Cores) -> SearchSpace:
        """The general model has too many variants to plan each, so its recipes are built from their parts."""
        k, pins, name = self.canon.k, self.pins, gemm.MODEL.name
        axes = {x: list(SWITCH_WORDS[x])[: None if x in self.varied else 1] for x in Switches._fields}
        options = [Switches(**params) for params in grid(axes, pins)]
        lengths: dict[Recipe, list[tuple[int | None, int | None]]] = {}
        for core, switches in itertools.product(cores, options):
            # A lone chain is added to zero, where fusion changes only the sign of an underflow.
            needs_two_chains = not (switches.fused or "fused" in pins or self.may_underflow)
            for interval, split in cuts(k, core.products, self.canon.block_depth, pins):
                recipe = self.canon.of_lengths(core, interval, split, switches)
                if needs_two_chains and recipe.cut.chain_length == k:
                    continue
                known = lengths.setdefault(recipe, [])
                # Splits of one chain each are promotion by another name. Other spellings add idle parameters.
                if not known or (split and known == [(split, None)] and not interval):
                    known.insert(
                        0 if self.product.tensors["a"].itemsize > 1 else len(known), (interval, split)
                    )

        def spell(recipe: Recipe) -> list[Spelling]:
            return [
                (name, {**x, "promote_every": interval, "split_length": split, **recipe.switches._asdict()})
                for x, (interval, split) in itertools.product(
                    cores.get(recipe.core, ()), lengths.get(recipe, ())
                )
            ]

        ranks: dict[Any, int] = {core: complexity((name, choosing[0])) for core, choosing in cores.items()}
        ranks |= {switches: complexity((name, switches._asdict())) for switches in options}

        def rank(x: Recipe) -> int:
            return int(
                ranks[x.core] + ranks[x.switches] + (x.cut.chain_length < k) + (x.cut.split_length < k)
            )

        every = [f"every {x}" for x in ("promote_every", "split_length") if x not in pins]
        searched = [describe(cores), *every, *(x for x in self.varied if x not in pins)]
        return self.space(sorted(lengths, key=rank), spell, searched)
