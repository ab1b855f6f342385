"""The quantisers and `convert` as subjects, with their faults. A row is one run of values with one scale."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL, Kind
from zeroulp.conformance.diagnosis.replay import Hypothesis, Part, Replay, Subject, Tensors, Window, with_step
from zeroulp.conformance.diagnosis.stores import through
from zeroulp.conformance.families.matmul.scale_faults import VALUE_FAULTS
from zeroulp.simulator.formats import FORMATS, Array, round_to, type_name, widen
from zeroulp.simulator.models.matrices import SCALE_BLOCK
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.models.quantise.lmdeploy_quantize_fp8 import Fp8Steps
from zeroulp.simulator.models.quantise.lmdeploy_quantize_kv import KvSteps
from zeroulp.simulator.oracles import Oracle


class Conversion(Subject):
    def __init__(self, problem: Problem, got: Tensors, want: Tensors, oracle: Oracle) -> None:
        super().__init__(got, want, oracle)
        self._x = problem.inputs["x"].reshape(self.height, self.width)
        self._saturate = problem.params.get("saturate", FORMATS[self.out_dtype].width_bits <= 8)

    def replay(self, index: int, rows: Array, cols: Array) -> Replay:
        x = widen(Window(rows, cols).of(self._x))
        replay = self.new_replay(index, rows, cols, {}, None, lambda _: x)
        return replace(replay, store=lambda _, y: round_to(y, self.out_dtype, saturate=self._saturate))


class Quantising(Subject):
    by_columns = False

    def __init__(self, problem: Problem, got: Tensors, want: Tensors, oracle: Oracle) -> None:
        x = problem.inputs["x"]
        self.is_fp8, self.x = problem.model.name == "lmdeploy.quantize_fp8", x.reshape(-1, x.shape[-1])
        self.block_rows = problem.params.get("block", (1, SCALE_BLOCK))[0]
        self.scales = want.get("out_scale")
        super().__init__(got, want, oracle)
        self.steps: Any = (
            Fp8Steps(self.block_rows, type_name(x), oracle)
            if self.is_fp8
            else KvSteps(FORMATS[type_name(x)], FORMATS[self.out_dtype], oracle)
        )
        self.parts = [Part(range(self.height), {"x": self.x})]

    def as_matrices(self, outputs: Tensors) -> Tensors:
        by_block = {name: y for name, y in outputs.items() if name != "out" and self.block_rows > 1}
        by_row = {name: y.repeat(self.block_rows, 0)[: len(self.x)] for name, y in by_block.items()}
        return super().as_matrices({**outputs, **by_row})

    def replay(self, index: int, rows: Array, cols: Array) -> Replay:
        height = self.block_rows
        needed = np.flatnonzero(np.isin(np.arange(self.height) // height, rows // height))
        kept = np.searchsorted(needed, rows)

        def compute(r: Replay) -> dict[str, Array]:
            values, *others = r.steps.scaled(r.tensors["x"])
            by_row = (y.reshape(len(y), -1).repeat(height, 0)[kept] for y in others)
            return {"out": values[kept], **dict(zip(("out_scale", "out_zero"), by_row, strict=False))}

        replay = self.new_replay(
            index, rows, cols, {"x": self.x[needed].astype(np.float32)}, self.steps, compute
        )
        return replace(replay, store=lambda _, y: round_to(y, self.out_dtype, saturate=True))


def _stored(name: str, change: Callable[[Array], Array], r: Replay) -> Replay:
    def compute(now: Replay) -> dict[str, Array]:
        outputs: Any = r.compute(now)
        return dict(outputs | {name: change(outputs[name].astype(np.float32)).astype(outputs[name].dtype)})

    return replace(r, compute=compute)


def _seeing(live: Callable[[Array], Array], extremes: Any, x: Array) -> Any:
    return extremes(np.where(live(np.arange(x.shape[1])), x, np.float32(np.nan)))


def _range_faults(width: int) -> Iterator[tuple[str, Callable[..., Any]]]:
    for count in (count for count in (8, 16, 32, 64, 96, 127) if count < width):
        yield (
            f"the range is taken over only the first {count} values of each {width}",
            partial(_seeing, partial(lambda n, i: i % width < n, count)),
        )
    for period in (2, 4, 8):
        yield (
            f"the range is taken over only one value in {period}",
            partial(_seeing, partial(lambda n, i: i % n == 0, period)),
        )
        yield (
            f"the range misses the last value of each {period}",
            partial(_seeing, partial(lambda n, i: i % n < n - 1, period)),
        )
    yield (
        f"the range misses the last value of each {width}",
        partial(_seeing, lambda i: i % width < width - 1),
    )


def _fp8_faults(subject: Quantising) -> Iterator[Hypothesis]:
    def steps(**fields: Any) -> Callable[[Replay], Replay]:
        return lambda r: r.set(**fields)

    yield Hypothesis(
        LEGAL,
        "the scale and the factor are exact quotients",
        partial(with_step, "scale_and_factor", lambda _, top: (top / np.float32(448), np.float32(448) / top)),
    )
    yield Hypothesis(
        LEGAL,
        "the factor is the exact reciprocal of the scale",
        partial(
            with_step, "scale_and_factor", lambda _, top: (top / np.float32(448), 1 / (top / np.float32(448)))
        ),
    )
    yield Hypothesis(
        LEGAL,
        "the values are divided by the scale, an exact quotient",
        partial(with_step, "scaled", lambda scaled, x: _divided(subject, x)),
    )
    if subject.block_rows > 1:
        yield Hypothesis(LEGAL, "the factor stays in float32", steps(factor_format="f32"))
    for floor in (1e-4, 1e-6, 1e-10, 1e-12):
        yield Hypothesis(
            "quantiser_range",
            f"a block's largest magnitude is taken to be at least {floor:g}",
            steps(floor=floor),
        )
    yield Hypothesis(
        "quantiser_range",
        "a block of zeros is not guarded against, so its factor is infinite",
        steps(floor=0.0),
    )
    yield Hypothesis(
        "quantiser_range",
        "a block's largest value is taken, not its largest magnitude",
        partial(with_step, "extremes", lambda extremes, x: extremes(np.fmax(x, 0))),
    )
    running = partial(with_step, "extremes", lambda extremes, x: np.maximum.accumulate(extremes(x), axis=1))
    yield Hypothesis("quantiser_range", "the largest magnitude is not reset from block to block", running)
    for largest, why in (
        (240.0, "e4m3fnuz's 240"),
        (224.0, "224"),
        (57344.0, "e5m2's 57344"),
        (127.0, "int8's 127"),
    ):
        yield Hypothesis("flavour", f"blocks are scaled to {why}, not to 448", steps(largest=largest))
    for kind, words, change in (fault for fault in VALUE_FAULTS if fault[0] == "scale_power_of_two"):
        yield Hypothesis(
            kind,
            f"the scales {words}",
            partial(
                with_step,
                "scale_and_factor",
                partial(lambda f, right, top: (s := f(right(top)[0]), 1 / s), change),
            ),
        )
    if subject.scales is not None and min(subject.scales.shape) > 1:
        for moved in (
            subject.scales.T.reshape(subject.scales.shape),
            subject.scales.reshape(subject.scales.shape[::-1]).T,
        ):
            yield Hypothesis(
                "scale_layout",
                "the scales are stored transposed",
                partial(
                    lambda m, r: _stored("out_scale", lambda _: m[r.rows // subject.block_rows], r), moved
                ),
            )


def _divided(subject: Quantising, x: Array) -> tuple[Array, Array]:
    scale = subject.steps.extremes(x) / np.float32(448)
    return x / subject.steps.spread(scale, x.shape), scale


def _kv_faults(subject: Quantising) -> Iterator[Hypothesis]:
    def extremes(change: Callable[[Array, Array], tuple[Array, Array]]) -> Callable[[Replay], Replay]:
        return partial(with_step, "extremes", lambda right, x: change(*right(x)))

    yield Hypothesis(
        "quantiser_range",
        "the range always takes in 0, as with idle lanes that hold it",
        extremes(lambda low, high: (np.fmin(low, 0), np.fmax(high, 0))),
    )
    yield Hypothesis(
        "quantiser_range",
        "the range is symmetric about 0",
        extremes(lambda low, high: (-np.fmax(-low, high), np.fmax(-low, high))),
    )
    span = subject.steps.span
    for other in (span + 1, span - 1, span // 2):
        yield Hypothesis(
            "quantiser_range",
            f"the range is divided by {other}, not by {span}",
            partial(lambda n, r: r.set(divisor=n), other),
        )
    yield Hypothesis(
        "nibble_or_zero", "the zero is stored negated", partial(_stored, "out_zero", np.negative)
    )

    def as_zero_point(r: Replay) -> Replay:
        scale: Any = r.compute(r)
        return _stored("out_zero", lambda zero: -zero / scale["out_scale"].astype(np.float32), r)

    yield Hypothesis(
        "nibble_or_zero", "the zero is stored as −minimum/scale, not as the minimum", as_zero_point
    )
    yield Hypothesis(
        LEGAL,
        "the codes are computed in float32",
        partial(
            with_step,
            "normalised",
            lambda _, x, scale, zero: np.nan_to_num(
                (x - through(zero, "f32")[..., None]) / through(scale, "f32")[..., None]
            ),
        ),
    )


def quantiser_faults(subject: Quantising) -> Iterator[Hypothesis]:
    yield from (_fp8_faults if subject.is_fp8 else _kv_faults)(subject)
    for text, change in _range_faults(SCALE_BLOCK if subject.is_fp8 else subject.width):
        yield Hypothesis("quantiser_range", text, partial(with_step, "extremes", change))
    kind: Kind
    for kind, words, value in VALUE_FAULTS:
        if "twice" not in words and "ignored" not in words:
            yield Hypothesis(kind, f"the stored scales {words}", partial(_stored, "out_scale", value))
