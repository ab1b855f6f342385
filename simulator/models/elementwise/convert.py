"""Conversions between number formats."""

from dataclasses import dataclass
from typing import Unpack

import numpy as np

from zeroulp.simulator.formats import FORMATS, Array, FormatName, widen
from zeroulp.simulator.models.blockwise import Blockwise
from zeroulp.simulator.models.coverage import ALL, Coverage
from zeroulp.simulator.models.model import Model, Outline
from zeroulp.simulator.models.plans import OracleOption, planner, runs_plan
from zeroulp.simulator.oracles import Oracle

_ARCHITECTURES = Coverage(ALL, "the roundings are those that PTX defines, measured on H100")


@dataclass(frozen=True)
class Rounding:
    out_dtype: str
    saturate: bool

    def outline(self, x: Array) -> Outline:
        return {"out": (x.shape, FORMATS[self.out_dtype].dtype)}

    def run(self, x: Array, form: Oracle) -> Array:
        return form.round_to(x, self.out_dtype, saturate=self.saturate)


@runs_plan(_ARCHITECTURES)
def convert(
    x: Array,
    *,
    out_dtype: FormatName,
    saturate: bool | None = None,
    arch: str = "hopper",
    **_: Unpack[OracleOption],
) -> Blockwise[Array]:
    """Each value rounded once to the nearest of another format, as by `cvt.rn` where PTX has that.

    By default, as on the GPU, formats of 8 bits or fewer saturate and wider ones do not.
    e8m0 follows ml_dtypes, with ties going up. PTX's `cvt.rz` and `cvt.rp` to it are not modelled.
    """
    if saturate is None:
        saturate = FORMATS[out_dtype].width_bits <= 8
    x = np.asarray(x)
    widen(x.flat[:1])  # refuses a type that holds no real numbers
    return Blockwise(Rounding(out_dtype, saturate), x, (1,) * x.ndim)


def convert_float64(x: Array, **_: object) -> Array:
    return widen(x)


MODEL = Model(
    "convert",
    convert,
    convert_float64,
    family="conversion",
    plan=planner(convert),
    searched={"saturate": (False, True)},
)
