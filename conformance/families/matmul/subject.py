"""A matrix product as a subject. Its replays run the model's own steps."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.replay import Hint, Replay, Subject, Window, remembering, spread
from zeroulp.conformance.families.matmul.overruns import are_products_of, past_row_ends
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name, widen
from zeroulp.simulator.layouts.tiles import mma_tile, wgmma_tile
from zeroulp.simulator.matrices import SCALE_BLOCK
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.model import Problem, Tensors
from zeroulp.simulator.oracles import Oracle

_BOUNDED_ELEMENTS = 1 << 22  # of an operand, in float64


def operand_rows(side: str, r: Replay) -> Array:
    """The rows of `a` or `b` that the replay multiplies."""
    return r.rows if side == "a" else np.asarray(r.steps.sources(r.cols))


def gathered(r: Replay, whole: Tensors) -> Replay:
    """The replay with its share of these whole tensors."""
    return r.put(**r.steps.gather(whole, r.rows, r.steps.sources(r.cols)))


def split_sums(r: Replay) -> list[Array]:
    """Two faults together may have made a problem whose tensors disagree about K."""
    x, depth = r.tensors, r.steps.scale_depth
    if "a" in x and x["a"].shape[1] != x["b"].shape[1]:
        raise InputError("a and b differ in K")
    if depth and any(x[name].shape[1] * depth < x["a"].shape[1] for name in ("scale_a", "scale_b")):
        raise InputError("the scales do not cover K")
    return list(r.steps.split_sums(r.steps.operands(x), r.oracle))


def _sums(r: Replay) -> Array:
    return np.asarray(r.steps.add_splits(split_sums(r), r.oracle))


def _finish(r: Replay, sums: Array) -> Array:
    return np.asarray(r.steps.finish(sums, r.tensors, r.oracle))


def _store(r: Replay, result: Array) -> Array:
    return np.asarray(r.steps.store(result, r.oracle))


class Multiplying(Subject):
    """A row is one of the output, and a part is a group or a batch."""

    adds_in_float32 = True

    def __init__(self, problem: Problem, got: Tensors, want: Tensors, oracle: Oracle) -> None:
        super().__init__(got, want, oracle)
        product: Product = problem.plan
        given = product.as_given()  # so that a cause counts K as the user does
        self.problem, self.steps, self.core, self.k = problem, product.steps, product.core, given.k
        self.bounded_rows = min(max(_BOUNDED_ELEMENTS // max(self.k, 1), 16), 1024)
        x = dict(product.tensors)
        self.unindexed = x["a"] if "indices" in x else None
        if "indices" in x:
            x["a"] = x["a"][x.pop("indices")]
        self.parts = replace(given, tensors=x).parts
        self.tensors = self.parts[self.focus].tensors
        self.promotes_sums = "a" in x and type_name(product.operands["a"]) in ("e4m3", "e5m2")
        if not self.steps.gated_silu:
            uses_wgmma = self.core and self.core.instruction == "wgmma" and not self.steps.from_zero
            self.usual_tile = wgmma_tile(*product.tile) if uses_wgmma else mma_tile()

    def replay(self, index: int, rows: Array, cols: Array) -> Replay:
        replay = self.new_replay(index, rows, cols, {}, _sums, _finish, _store)
        return remembering(gathered(replay, self.parts[index].tensors))

    def steps_with(self, **params: Any) -> Gemm | None:
        """The model's steps for other values of its parameters, if it has those and takes them."""
        if not params.keys() <= self.problem.model.parameters.keys():
            return None
        try:
            product: Product = self.problem.with_params(**params).plan
        except InputError:
            return None
        return product.steps

    def own_hint(self) -> Hint | None:
        leanings = (next(self.leaning(width)) for width in (128, 64, 32, 16) if width < self.k)
        piece, cosine, factor = max(leanings, key=lambda found: found[1], default=(range(0), 0, 0))
        text = f"K from {piece.start} to {piece.stop - 1} seems to count {1 + factor:.3g} times"
        return ("k_tail", text) if cosine > 0.98 else self._overrun_hint()

    def _overrun_hint(self) -> Hint | None:
        """No dump holds what follows a B that is stored as [K, N], but it holds what follows A's rows."""
        part = self.parts[self.focus]
        if not self.k or self.steps.gated_silu:
            return None
        window = Window(spread(np.array(part.rows[:-1], int), 512), spread(self.box.cols, 32))
        errors = widen(window.of(self.got["out"])) - widen(window.of(self.want["out"]))
        x = self.steps.gather(part.tensors, window.rows - part.origin, window.cols)
        for depth in (depth for depth in (16, 32, 64, 128, 256) if self.k % depth):
            more = widen(past_row_ends(part.tensors["a"], window.rows - part.origin, -self.k % depth))
            if are_products_of(errors, more * widen(x["scale_a"][:, -1:]) if "scale_a" in x else more):
                return "padding_leak", (
                    f"the errors follow the {more.shape[1]} values past the end of each row of A, as if "
                    f"the last {depth}-deep tile of K were not masked and read what lies behind B"
                )
        return None

    @cached_property
    def _residual(self) -> tuple[Array, Array]:
        """The errors along one row or column that has many, and the products behind those outputs."""
        row = self.screen.rows[self.wrong[self.screen.rows].sum(axis=1).argmax()]
        cols, rows = np.flatnonzero(self.wrong[row]), self.parts[self.focus].rows
        window = Window(row[None], cols[cols // SCALE_BLOCK == cols[0] // SCALE_BLOCK])
        if len(window.cols) < 8:
            wrong_rows = rows.start + np.flatnonzero(self.wrong[rows.start : rows.stop, cols[0]])
            window = Window(spread(wrong_rows, 128), cols[:1])
        (r,) = self.replays(window)
        a, b = self.steps.real_operands(r.tensors)
        error = widen(window.of(self.got["out"])) - widen(window.of(self.want["out"]))
        products = (a[:, None] * b[: len(window.cols)]).reshape(error.size, -1)
        return np.nan_to_num(error.ravel(), posinf=0, neginf=0), np.nan_to_num(products, posinf=0, neginf=0)

    def leaning(self, width: int) -> Iterator[tuple[range, float, float]]:
        """Pieces of K, by how closely the errors follow their products: with the cosine and the factor."""
        error, products = self._residual
        pieces = np.add.reduceat(products, np.arange(0, self.k, width), axis=1)
        along, sizes = error @ pieces, np.linalg.norm(pieces, axis=0)
        cosines = np.nan_to_num(np.abs(along) / sizes / np.linalg.norm(error)) * (len(np.unique(error)) >= 8)
        for i in np.argsort(-cosines, kind="stable").tolist():
            yield range(i * width, min((i + 1) * width, self.k)), cosines[i], along[i] / sizes[i] ** 2

    def suspects(self, width: int) -> list[range]:
        """The pieces of K worth a replay each: the likeliest, the first and the last."""
        pieces = [piece for piece, *_ in self.leaning(width)]
        ends = sorted(pieces, key=lambda piece: piece.start)
        return list(dict.fromkeys([*pieces[:2], ends[-1], ends[0]])) if len(pieces) > 1 else []
