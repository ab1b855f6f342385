"""The matrix models as subjects: each is brought into a general form, of sums and what follows them."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.replay import Part, Replay, Subject, Tensors, Window, spread
from zeroulp.simulator.formats import Array, type_name, widen
from zeroulp.simulator.models.matmul.gemm import BY_BLOCK, finish, gemm, scaled_factors, scaling_mode
from zeroulp.simulator.models.matmul.lmdeploy_epilogue import lmdeploy_epilogue
from zeroulp.simulator.models.matmul.lmdeploy_gemm import lmdeploy_gemm
from zeroulp.simulator.models.matmul.sglang_gemm_int8 import batch_vectors, exact_sums, scale_sums
from zeroulp.simulator.models.matmul.torch_scaled_mm import recipe, torch_scaling
from zeroulp.simulator.models.matmul.triton_dot import as_gemm
from zeroulp.simulator.models.matrices import SCALE_BLOCK, as_float32, product_shape
from zeroulp.simulator.models.registry import Problem
from zeroulp.simulator.models.storage.codes import as_format
from zeroulp.simulator.oracles import Oracle

_STAGES = ("alpha", "beta", "gated_silu")


def b_rows(replay: Replay) -> Array:
    """The columns of the sums that the replay's columns come from."""
    return (2 * replay.cols[:, None] + [0, 1]).ravel() if replay.params.get("gated_silu") else replay.cols


def gathered(replay: Replay, tensors: Tensors) -> Replay:
    """The replay with its share of these whole tensors. Scales become one for each row and column."""
    i, j = replay.rows, b_rows(replay)
    taken: dict[str, Array] = {}
    for name, x in tensors.items():
        match name:
            case "a" | "scale_bias":
                taken[name] = x[i]
            case "b" | "bias":
                taken[name] = x[j]
            case "scale_a":
                taken[name] = x[np.minimum(i, len(x) - 1)]
            case "scale_b":
                taken[name] = x[np.minimum(j // replay.params.get("b_span", 1), len(x) - 1)]
            case _:
                taken[name] = x[..., i[:, None], j].astype(np.float32)
    return replay.put(**taken)


def by_block(replay: Replay) -> bool:
    return replay.params.get("scaling") in BY_BLOCK


def _chosen(replay: Replay, *names: str) -> dict[str, Any]:
    return {
        name: replay.params[name]
        for name in (*names, "arch", "instruction", "accumulator")
        if name in replay.params
    }


def gemm_sums(r: Replay) -> Array:
    options = _chosen(r, "promote_every", "split_length", "scale_order", "fused", "ftz")
    if by_block(r):
        options |= {"scale_a": r.tensors["scale_a"], "scale_b": r.tensors["scale_b"], "scaling": "row_block"}
    return gemm(r.tensors["a"], r.tensors["b"], **options, oracle=r.oracle)


def _gemm_finish(r: Replay, x: Array) -> Array:
    fused_bias, plus_zero, ftz = (r.params.get(name, False) for name in ("fused_bias", "plus_zero", "ftz"))
    order, factors = r.params.get("scale_order", "product"), None
    if "scale_a" in r.tensors and not by_block(r):
        factors = scaled_factors(x, r.tensors["scale_a"], r.tensors["scale_b"].T, order, ftz, r.oracle)
    return finish(x, factors, r.tensors.get("bias"), fused_bias, plus_zero, ftz, r.oracle)


def _split_k_sums(r: Replay) -> Array:
    options = _chosen(r, "tile_k", "k_groups", "splits")
    return lmdeploy_gemm(r.tensors["a"], r.tensors["b"], **options, out_dtype="f32", oracle=r.oracle)


def _given_sums(r: Replay) -> Array:
    return lmdeploy_epilogue(r.tensors["partials"], oracle=r.oracle)


def _epilogue(r: Replay, x: Array) -> Array:
    c, scale_bias = r.tensors.get("c"), r.tensors.get("scale_bias")
    return lmdeploy_epilogue(x[None], c, scale_bias, **_chosen(r, *_STAGES), oracle=r.oracle)


def _int8_sums(r: Replay) -> Array:
    return exact_sums(r.tensors["a"], r.tensors["b"])


def _int8_finish(r: Replay, x: Array) -> Array:
    row, column, bias = r.tensors["scale_a"], r.tensors["scale_b"].T, r.tensors.get("bias", -0.0)
    return scale_sums(x.astype(np.float32), row, column, bias, r.params.get("variant", "visitor"), r.oracle)


def _groups(x: Tensors, height: int) -> list[Part]:
    tensors = {name: array for name, array in x.items() if name not in ("offsets", "indices")}
    if "offsets" not in x:
        return [Part(range(height), tensors)]
    return [
        Part(range(*bounds), tensors | {name: x[name][group] for name in ("b", "scale_b") if name in x})
        for group, bounds in enumerate(pairwise(x["offsets"].tolist()))
    ]


class Product(Subject):
    """`family` is the general model that the problem's own is a preset of."""

    def __init__(self, problem: Problem, got: Tensors, want: Tensors, oracle: Oracle) -> None:
        super().__init__(got, want, oracle)
        self.model, self.params, x = problem.model.name, dict(problem.params), dict(problem.inputs)
        self.unindexed = x["a"] if "indices" in x else None
        self.family = FAMILIES[self.model]
        self._stages: tuple[Callable[..., Array], ...]
        if self.family == "gemm":
            self._as_gemm(x)
        elif self.family == "int8":
            self._as_int8(x)
        else:
            self._as_split_k(x)
        self.tensors = self.parts[self.focus].tensors
        self.k = self.tensors["a"].shape[1] if "a" in self.tensors else 0

    def _as_gemm(self, x: dict[str, Array]) -> None:
        self._stages = gemm_sums, _gemm_finish
        scaling: Any = "block" if self.model == "lmdeploy.gemm_fp8" else self.params.get("scaling")
        if "scale_a" in x:
            x |= {name: as_float32(name, x[name]) for name in ("scale_a", "scale_b")}
            scaling = scaling or scaling_mode(
                x["scale_a"], x["scale_b"], *product_shape(x["a"], x["b"]), None
            )
            if scaling not in BY_BLOCK:
                x |= {name: x[name].reshape(-1, 1) for name in ("scale_a", "scale_b")}
        if self.model == "torch.scaled_mm":
            scaling = torch_scaling(x["a"], x["b"], x["scale_a"], x["scale_b"], scaling)
            split = self.params.get("split_length", np.inf) < x["a"].shape[1]
            fast, order = self.params.get("fast_accum", False), self.params.get("scale_order")
            self.params |= recipe(scaling, fast, split, order)
        elif self.model == "triton.dot":
            x["a"], x["b"], self.params["promote_every"] = as_gemm(x["a"], x["b"], **self.params)
        if scaling == "block_row":
            scaling, x["scale_a"] = "row_block", x["scale_a"][np.arange(self.height) // SCALE_BLOCK]
        if "bias" in x:
            x["bias"] = as_float32("bias", x["bias"]).ravel()
        self.params.setdefault("ftz", self.model == "lmdeploy.gemm_fp8")
        self.params |= {"scaling": scaling, "b_span": SCALE_BLOCK if scaling == "block" else 1}
        self.parts = _groups(x, self.height)

    def _as_split_k(self, x: dict[str, Array]) -> None:
        self._stages = _given_sums if "partials" in x else _split_k_sums, _epilogue
        self.params.setdefault("splits", 1)
        if "indices" in x:
            x["a"] = x["a"][x["indices"]]
        if "c" in x and x["c"].dtype.kind in "iu":
            x["c"] = as_format("c", x["c"], self.out_dtype)
        self.parts = _groups(x, self.height)

    def _as_int8(self, x: dict[str, Array]) -> None:
        self._stages = _int8_sums, _int8_finish
        _, u, v, bias = batch_vectors(x["a"], x["b"], x["scale_a"], x["scale_b"], x.get("bias"))
        batch = {name: np.broadcast_to(x[name], (len(u), *x[name].shape[-2:])) for name in "ab"}
        batch |= {"scale_a": u[..., None], "scale_b": v[..., None]} | ({"bias": bias} if "bias" in x else {})
        m = self.height // len(u)
        self.parts = [
            Part(range(i * m, (i + 1) * m), {name: array[i] for name, array in batch.items()}, i * m)
            for i in range(len(u))
        ]

    def replay(self, index: int, rows: Array, cols: Array) -> Replay:
        return gathered(
            self.new_replay(index, rows, cols, {}, self.params, *self._stages), self.parts[index].tensors
        )

    @property
    def is_fp8(self) -> bool:
        return "a" in self.tensors and type_name(self.tensors["a"]).startswith("e")

    @cached_property
    def _residual(self) -> tuple[Array, Array]:
        """The errors along one row or column that has many, and the products behind those outputs."""
        row = self.screen.rows[self.wrong[self.screen.rows].sum(axis=1).argmax()]
        cols, rows = np.flatnonzero(self.wrong[row]), self.parts[self.focus].rows
        window = Window(row[None], cols[cols // SCALE_BLOCK == cols[0] // SCALE_BLOCK])
        if len(window.cols) < 8:
            window = Window(
                spread(rows.start + np.flatnonzero(self.wrong[rows.start : rows.stop, cols[0]]), 128),
                cols[:1],
            )
        (r,) = self.replays(window)
        a, b = (widen(r.tensors[side]) for side in "ab")
        if "scale_a" in r.tensors:
            block = np.arange(self.k) // SCALE_BLOCK if by_block(r) else [0]
            a, b = a * r.tensors["scale_a"][:, block], b * r.tensors["scale_b"][:, block]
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


FAMILIES: Mapping[str, str] = {
    "gemm": "gemm",
    "torch.scaled_mm": "gemm",
    "torch.matmul": "gemm",
    "triton.dot": "gemm",
    "lmdeploy.gemm_fp8": "gemm",
    "lmdeploy.gemm": "split_k",
    "lmdeploy.epilogue": "split_k",
    "sglang.gemm_int8": "int8",
}
