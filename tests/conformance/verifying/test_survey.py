"""The one pass over a right output, against the general comparison."""

import numpy as np
import pytest

from zeroulp.conformance.verifying.comparison import Comparison
from zeroulp.conformance.verifying.survey import is_widened
from zeroulp.simulator.formats import FORMATS, bits

SIZE = 1000
"""It leaves a part of a vector over."""


def arrays(name):
    want = np.random.default_rng(0).normal(size=SIZE)
    got = want.astype(FORMATS[name].dtype)
    return {"want": want, "plain": got.copy(), "got": got, "shadow": np.nextafter(want, 0)}


def facts(x):
    marks = x.unwritten, x.not_finite, x.undefined, x.beyond, x.ordinary, x.counted
    numbers = x.scale, x.bound.tolist(), x.residual, x.is_mostly_hidden, np.float32(x.rounding_error)
    return [np.flatnonzero(y).tolist() for y in marks], [repr(y) for y in numbers]


def spoil(x, how, at):
    if how == "poison":
        x["got"][at:][:1].view(np.uint8)[:] = 0xFE
    elif how:
        name, value = how
        x[name][at] = value


@pytest.mark.parametrize("name", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("at", [5, SIZE - 1])
@pytest.mark.parametrize(
    "how",
    [None, "poison", ("plain", np.inf), ("got", np.nan), ("want", np.nan), ("want", -1e30), ("shadow", 9)],
)
def test_it_gives_what_the_general_comparison_does(name, at, how):
    spoil(x := arrays(name), how, at)
    strided = {key: y.repeat(2)[::2] for key, y in x.items()}
    with np.errstate(all="ignore"):
        quick, general = Comparison("out", **x), Comparison("out", **strided)
        assert ("gap" in vars(quick), "gap" in vars(general)) == (bool(how), True)
        assert facts(quick) == facts(general)


@pytest.mark.parametrize("at", [5, SIZE - 1])
def test_a_changed_input_is_seen(at):
    narrow = arrays("f16")["got"]
    wide = narrow.astype(np.float64)
    assert is_widened(narrow, wide)
    bits(wide)[at] += 1
    assert not is_widened(narrow, wide)
