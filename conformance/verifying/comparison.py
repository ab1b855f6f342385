"""One output against the reference: its residual, its bound, and the elements beyond that."""

from functools import cached_property

import numpy as np

from zeroulp.conformance.verifying.runs import SHADOW_POISON
from zeroulp.conformance.verifying.survey import survey_of
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.ptx.shadows.planes import is_float

_OF_THE_LARGEST, _OF_THE_ERROR = 2.0**-44, 2.0**-26
"""Float64's own noise: a part of the largest output, and a part of the kernel's largest rounding error.

The second grows with cancellation, as float64's error is 2^-29 of float32's.
"""
_LEAST_MASK, _MASK_GAP, _MOST_MASKS = 2.0**13, 2.0**-8, 3
_MOST_CONSTANTS = 4
_VISIBLE_GAP = 2.0**-10
_LEAST_NORM = 1e-140


def largest(x: Array, where: Array | bool = True) -> float:
    """In magnitude."""
    if not isinstance(where, bool) and where.all():  # a mask makes it several times as slow
        where = True
    return max(float(x.max(initial=0, where=where)), -float(x.min(initial=0, where=where)))


def _norm(x: Array) -> float:
    """Scaled where the squares would leave float64's range."""
    if _LEAST_NORM < (norm := float(np.linalg.norm(x))) < np.inf or not (top := largest(x)):
        return norm
    return top * float(np.linalg.norm(x / top))


def _is_filled(x: Array, byte: int) -> Array:
    return np.asarray(bits(x) == int.from_bytes(bytes([byte]) * x.itemsize))


def _without_masks(want: Array, finite: Array) -> Array:
    """Values such as -1e30, far above the rest, must not widen the bound of the rest."""
    for _ in range(_MOST_MASKS):
        if (top := largest(want, finite)) < _LEAST_MASK:
            break
        rest = finite & (abs(want) < top * (1 - _MASK_GAP))
        if not rest.any() or largest(want, rest) > top * _MASK_GAP:
            break
        finite = rest
    return finite


class Comparison:
    """`got` is from the run that gave the shadows, and `plain` from the one with the checks."""

    def __init__(self, name: str, want: Array, plain: Array, got: Array, shadow: Array) -> None:
        self.name, self.shape = name, got.shape
        want, plain, self.got, self.shadow = np.atleast_1d(want, plain, got, shadow)
        self.want = want.astype(np.float64, copy=False)
        self.is_of_codes = got.dtype.kind in "iu" and is_float(want)
        """Integers, against a reference that may be unrounded."""
        self._given_want = want
        if not self._settle_if_right(plain):
            self._examine(plain)

    def _settle_if_right(self, plain: Array) -> bool:
        """Gives in one pass what `_examine` would, if all is finite, of usual size and within the bound."""
        found = survey_of(self.want, self.shadow, plain, self.got, SHADOW_POISON, _VISIBLE_GAP)
        if not found or found.largest_want >= _LEAST_MASK:
            return False
        bound = _OF_THE_LARGEST * found.largest_want + _OF_THE_ERROR * found.largest_error
        norm, error_norm = found.want_squares**0.5, found.error_squares**0.5
        is_in_range = norm > _LEAST_NORM and (_LEAST_NORM < error_norm < np.inf or not found.largest_error)
        if found.largest_gap > bound or not is_in_range or 4 * found.visible_gaps > self.want.size:
            return False
        self.unwritten = self.not_finite = self.undefined = self.beyond = np.zeros(self.want.shape, bool)
        self.ordinary = self.counted = np.ones(self.want.shape, bool)
        self.scale, self.bound = found.largest_want, np.array(bound)
        self._norm, self.rounding_error = norm, error_norm / norm
        self.residual, self.is_mostly_hidden = found.largest_gap / self.scale, False
        return True

    def _examine(self, plain: Array) -> None:
        want, got, finite = self._given_want, self.got, np.isfinite(self.want)
        self.unwritten = _is_filled(self.got, SHADOW_POISON) & ~_is_filled(plain, SHADOW_POISON)
        self.not_finite = finite & ~(np.isfinite(plain) & np.isfinite(self.got)) & ~self.unwritten
        self.undefined = np.isnan(self.want) & ~np.isnan(self.got)
        """The reference is NaN, and the kernel is not."""
        self.ordinary = _without_masks(self.want, finite)
        self.scale = largest(self.want, self.ordinary)
        self.bound = self._noise() if is_float(got) or is_float(want) else np.zeros(())
        self.beyond = self.gap > self.bound

    @cached_property
    def counted(self) -> Array:
        """The elements whose rounding error means something."""
        return np.asarray(self.ordinary & ~(self.not_finite | self.unwritten) & np.isfinite(self.shadow))

    def errors(self) -> Array:
        """What rounding did to each element that is counted."""
        errors = np.zeros_like(self.shadow)
        np.subtract(self.got, self.shadow, out=errors, where=self.counted, dtype=np.float64)
        return errors

    def _noise(self) -> Array:
        bound = np.array(_OF_THE_LARGEST * self.scale + _OF_THE_ERROR * largest(self.errors()))
        masks = ~self.ordinary & np.isfinite(self.want)
        return np.where(masks, _OF_THE_ERROR * abs(self.want), bound) if masks.any() else bound

    @cached_property
    def gap(self) -> Array:
        want = self._given_want
        gap: Array = np.subtract(self.shadow, self.want)
        np.abs(gap, out=gap)
        if self.got.dtype == np.float64:  # it needs no shadow to be right
            gap = np.fmin(gap, abs(self.got - self.want))
        if self.is_of_codes:
            gap = np.maximum(gap - 0.5, 0)
        elif not is_float(self.got) and not is_float(want):  # float64 does not hold every integer
            gap = np.maximum(gap, (self.shadow == self.got) & (self.got != want))
        gap[np.isnan(gap)] = np.inf
        gap[np.isnan(self.want) | np.isinf(self.want) & (self.got == self.want)] = 0
        if is_float(self.got):
            # A constant that is only stored has no shadow, and is right if it is the reference's, rounded.
            bare = np.nonzero((gap > self.bound) & (self.shadow == self.got))
            is_rounded = self.want[bare].astype(self.got.dtype) == self.got[bare]
            if len(np.unique(self.want[bare][is_rounded])) <= _MOST_CONSTANTS:
                gap[bare] = np.where(is_rounded, 0, gap[bare])
        return gap

    def forget_gap(self) -> None:
        """To give up its room."""
        vars(self).pop("gap", None)

    @cached_property
    def residual(self) -> float:
        is_number = ~(self.unwritten | self.not_finite)
        return self.relative(self.gap if is_number.all() else np.where(is_number, self.gap, 0))

    @cached_property
    def is_mostly_hidden(self) -> bool:
        """Where the kernel's own value is near its shadow, that shadow is no noise of float64's."""
        at = np.nonzero(self.gap > _VISIBLE_GAP * abs(self.want))
        errors = abs(self.got[at].astype(np.float64) - self.shadow[at])
        return bool(
            4 * np.count_nonzero((self.shadow[at] != 0) & (4 * errors < self.gap[at])) > self.want.size
        )

    def widen_bound(self, by: Array) -> None:
        gap, self.bound = self.gap, self.bound + by  # the gap is that under the first bound
        self.beyond = gap > self.bound

    def change_in(self, other: Array) -> Array:
        """How far other shadows are from its own."""
        other = np.atleast_1d(other)
        change: Array = abs(other - self.shadow)
        change[(other == self.shadow) | np.isnan(other) & np.isnan(self.shadow)] = 0
        return np.nan_to_num(change, copy=False, nan=np.inf, posinf=np.inf)

    def relative(self, x: Array) -> float:
        """The largest among the ordinary elements, over the largest reference."""
        size = largest(x, self.ordinary if x.ndim else bool(self.ordinary.any()))
        return size / self.scale if self.scale else size

    @cached_property
    def _norm(self) -> float:
        return _norm(np.where(self.counted, self.want, 0))

    def relative_rms(self, errors: Array) -> float:
        return _norm(errors) / (self._norm or 1)

    @cached_property
    def rounding_error(self) -> float:
        return self.relative_rms(self.errors())
