"""A quantiser's float32 operations, as one way of building it has them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.formats import E4M3, F32, Array, Format, bits
from zeroulp.simulator.oracles import Oracle

Division = Literal["ieee", "full", "approx"]
NanRule = Literal["skip", "high", "low", "spread", "x86"]

_QUIET, _X86_DEFAULT_NAN = np.uint32(0x00400000), np.uint32(0xFFC00000)
_E4M3_FRACTION = np.uint32(0x00700000)


@dataclass(frozen=True)
class Arithmetic:
    form: Oracle
    division: Division
    nan: NanRule

    def mul(self, a: ArrayLike, b: ArrayLike) -> Array:
        return self._with_nans(self.form.mul(a, b, ftz=self.division == "approx"), b, a)  # PyTorch's order

    def div(self, a: ArrayLike, b: ArrayLike) -> Array:
        if self.division == "ieee":
            return self._with_nans(self.form.div(a, b), a, b)
        a, b = np.broadcast_arrays(np.asarray(a, np.float32), np.asarray(b, np.float32))
        return self.form.sfu("div.full" if self.division == "full" else "div.approx.ftz", a, b)

    def _with_nans(self, result: Array, a: ArrayLike, b: ArrayLike) -> Array:
        """An x86 processor passes on its first operand that is NaN. A NaN of its own is negative."""
        if self.nan != "x86" or not np.isnan(result).any():
            return result
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        nans = np.where(np.isnan(a), bits(a), np.where(np.isnan(b), bits(b), _X86_DEFAULT_NAN)) | _QUIET
        return np.where(np.isnan(result), nans, bits(result)).view(np.float32)

    def narrow(self, x: Array, fmt: Format) -> Array:
        """To the nearest, saturating."""
        if fmt is F32:
            return x
        rounded = self.form.round_to(x, fmt, saturate=True)
        if self.nan == "x86" and fmt.signed and (is_nan := np.isnan(x)).any():
            bits(rounded)[is_nan] = _software_nan_codes(bits(x)[is_nan].astype(np.int64), fmt)
        return rounded

    def widen(self, x: Array) -> Array:
        """To float32. PyTorch keeps the fraction of e4m3's NaN."""
        wide = x.astype(np.float32)
        if self.nan == "x86" and x.dtype == E4M3.dtype:
            bits(wide)[np.isnan(wide)] |= _E4M3_FRACTION
        return wide


def _software_nan_codes(nans: Array, fmt: Format) -> Array:
    """PyTorch keeps the sign. For a format with no NaN, torchao rounds the bits as a number's, and wraps."""
    sign = (nans >> 31) * fmt.sign_bit
    if fmt.nan_code:
        return np.asarray(sign | fmt.nan_code)
    dropped = F32.fraction_bits - fmt.fraction_bits
    rebiased = (nans & 0x7FFFFFFF) + (fmt.bias - F32.bias << F32.fraction_bits)
    return np.asarray(sign | np.rint(np.ldexp(rebiased, -dropped)).astype(np.int64) & 0xFF)
