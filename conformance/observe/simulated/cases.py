"""Our own cases, run by their launchers on a simulated GPU."""

import warnings
from dataclasses import dataclass, field
from typing import ClassVar

from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.observe.launching import POISONS, launch_once, under_each_poison
from zeroulp.conformance.observe.observations import NoObservation, Observation
from zeroulp.conformance.observe.simulated.compiling import compiler
from zeroulp.conformance.observe.simulated.gpu import H100, Edit, simulated_gpu, unedited
from zeroulp.conformance.observe.simulated.session import Session, UncertainBitsWarning, opened
from zeroulp.conformance.observe.simulated.watching import watch_simulations
from zeroulp.conformance.results import Source
from zeroulp.simulator.ptx.syntax import PtxError


@dataclass(frozen=True)
class Simulation:
    """The second launch has another order of warps and blocks, as well as another poison."""

    edit: Edit = unedited
    compiler: str = field(default_factory=compiler)
    source: ClassVar[Source] = "simulated"

    def observe(self, case: Case) -> Observation:
        inputs = case.inputs()

        def launch(poison: int) -> tuple[Tensors, list[str]]:
            with opened(Session(seed=POISONS.index(poison))), simulated_gpu(self.edit):
                return launch_once(case, inputs, poison)

        try:
            with (
                watch_simulations() as watch,
                warnings.catch_warnings(action="ignore", category=UncertainBitsWarning),
            ):
                outputs, defects = under_each_poison(launch)
        except PtxError as error:
            raise NoObservation("error", str(error)) from None
        origin = {"gpu": H100.name, "compiler": self.compiler}
        return Observation(inputs, outputs, origin, defects, notes=watch.doubts)
