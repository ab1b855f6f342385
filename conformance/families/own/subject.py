"""A user's model as a subject. A replay runs it again, with edits to its instructions."""

import time
from functools import cached_property

import numpy as np

from zeroulp.conformance.diagnosis.replay import Replay, Subject, Window, unchanged
from zeroulp.conformance.families.own.edits import Editor, Edits, Openings
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.model import Problem, Tensors, outline_of
from zeroulp.simulator.oracles import Oracle
from zeroulp.simulator.watched import watched_oracle, watching


class Rerunning(Subject):
    steps = Edits()
    has_last_rounding = False

    def __init__(self, problem: Problem, got: Tensors, want: Tensors, oracle: Oracle) -> None:
        super().__init__(got, want, oracle)
        self._problem, self._outline = problem, outline_of(want)
        model = problem.model
        self._takes_windows = model.takes("rows") and len(model.all_outputs) == 1 and want["out"].ndim == 2

    def replay(self, index: int, rows: Array, cols: Array) -> Replay:
        def compute(r: Replay) -> dict[str, Array]:
            return self._run(Window(rows, cols), Editor(r.steps, self.oracle))

        return self.new_replay(index, rows, cols, {}, compute, store=unchanged)

    @cached_property
    def survey(self) -> tuple[Openings, float]:
        """What could be edited, and the seconds that a run for the screen takes."""
        openings = Openings()
        try:
            self._run(self.screen, Editor(self.steps, self.oracle, openings))
            start = time.process_time()
            self._run(self.screen, Editor(self.steps, self.oracle))
        except InputError:
            return Openings(), 0.0
        return openings, time.process_time() - start

    def _run(self, window: Window, editor: Editor) -> dict[str, Array]:
        chosen = (window.rows.tolist(), window.cols.tolist()) if self._takes_windows else ()
        try:
            with watching(editor), np.errstate(all="ignore"):
                named = self._problem.predict(watched_oracle(self.oracle), *chosen)
            outputs = {name: named[name] for name in self._outline}
        except Exception as error:  # the user's code can raise anything on values that it did not expect
            raise InputError(f"the model does not run with this edit: {error}") from None
        shape = len(window.rows), len(window.cols)
        if outline_of(outputs) != ({"out": (shape, self._outline["out"][1])} if chosen else self._outline):
            raise InputError("this edit changes the type or the shape of an output")
        if chosen:
            return outputs
        matrices = self.as_matrices(outputs)
        return {name: window.of(x) if name == "out" else x[window.rows] for name, x in matrices.items()}
