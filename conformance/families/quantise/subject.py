"""The quantisers and `convert` as subjects. A row is one run along the last axis of x."""

from dataclasses import replace
from math import prod

import numpy as np

from zeroulp.conformance.diagnosis.replay import Replay, Subject, Window
from zeroulp.simulator.formats import Array, round_to, widen
from zeroulp.simulator.models.elementwise.convert import StochasticRounding
from zeroulp.simulator.models.model import Problem, Tensors
from zeroulp.simulator.oracles import Oracle


class Conversion(Subject):
    def __init__(self, problem: Problem, got: Tensors, want: Tensors, oracle: Oracle) -> None:
        super().__init__(got, want, oracle)
        self.steps, self.x = problem.plan.steps, problem.plan.x.reshape(self.height, self.width)

    def replay(self, index: int, rows: Array, cols: Array) -> Replay:
        window = Window(rows, cols)

        def store(r: Replay, values: Array) -> Array:
            steps = r.steps
            if isinstance(steps, StochasticRounding):
                steps = replace(steps, random=window.of(steps.random.reshape(self.x.shape)))
            return np.asarray(steps.run(values, r.oracle))

        x = widen(window.of(self.x))
        return self.new_replay(index, rows, cols, {}, lambda _: x, store=store)


class Quantising(Subject):
    by_columns = False

    def __init__(self, problem: Problem, got: Tensors, want: Tensors, oracle: Oracle) -> None:
        plan = problem.plan
        self.steps, self.x = plan.steps, plan.x.reshape(-1, plan.x.shape[-1])
        self.block_rows, self.block_width = prod(plan.block[:-1]), plan.block[-1]
        self.scales = want.get("out_scale")
        super().__init__(got, want, oracle)

    def as_matrices(self, outputs: Tensors) -> Tensors:
        """Each row gets the scales of its blocks."""
        by_block = {name: y for name, y in outputs.items() if name != "out" and self.block_rows > 1}
        blocks = np.arange(len(self.x)) // self.block_rows
        by_row = {name: y.reshape(-1, y.shape[-1])[blocks] for name, y in by_block.items()}
        return super().as_matrices({**outputs, **by_row})

    def replay(self, index: int, rows: Array, cols: Array) -> Replay:
        """It quantises the whole of each block that the rows touch."""
        needed = np.flatnonzero(np.isin(np.arange(self.height) // self.block_rows, rows // self.block_rows))
        kept = np.searchsorted(needed, rows)

        def compute(r: Replay) -> dict[str, Array]:
            outputs = r.steps.scaled(r.tensors["x"], r.oracle)._asdict()
            out = {"out": outputs.pop("out")[kept]}
            return out | {name: y.reshape(len(y), -1)[kept // self.block_rows] for name, y in outputs.items()}

        def store(r: Replay, values: Array) -> Array:
            return round_to(values, r.out_dtype, saturate=True)

        tensors = {"x": self.x[needed].astype(np.float32)}
        return self.new_replay(index, rows, cols, tensors, compute, store=store)


class GeneralQuantising(Quantising):
    def replay(self, index: int, rows: Array, cols: Array) -> Replay:
        return replace(super().replay(index, rows, cols), store=lambda r, x: r.steps.codes(x, r.oracle))
