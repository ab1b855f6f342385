"""Conversions between number formats."""

from zeroulp.simulator.formats import FORMATS, Array, FormatName, widen
from zeroulp.simulator.models.coverage import ALL, Coverage
from zeroulp.simulator.models.model import Model
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.oracles import Oracle, get_oracle

_ARCHITECTURES = Coverage(ALL, "the roundings are those that PTX defines, measured on H100")


@checked(_ARCHITECTURES)
def convert(
    x: Array,
    *,
    out_dtype: FormatName,
    saturate: bool | None = None,
    arch: str = "hopper",
    oracle: str | Oracle = "auto",
) -> Array:
    """Each value rounded once to the nearest of another format, as by `cvt.rn` where PTX has that.

    By default, as on the GPU, formats of 8 bits or fewer saturate and wider ones do not.
    e8m0 follows ml_dtypes, with ties going up. PTX's `cvt.rz` and `cvt.rp` to it are not modelled.
    """
    if saturate is None:
        saturate = FORMATS[out_dtype].width_bits <= 8
    return get_oracle(oracle).round_to(x, out_dtype, saturate=saturate)


def convert_float64(x: Array, **_: object) -> Array:
    return widen(x)


MODEL = Model("convert", convert, convert_float64, family="conversion", searched={"saturate": (False, True)})
