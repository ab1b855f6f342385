"""Not PTX: tests for the values that make a decision of the assembler matter, where that is in doubt."""

import itertools

from zeroulp.simulator.ptx.forms import Definition, Form
from zeroulp.simulator.ptx.jit.control import when
from zeroulp.simulator.ptx.jit.values import Value, mask_of
from zeroulp.simulator.ptx.rounding import is_nan


def _doubt_where(form: Form, condition: Value) -> None:
    with when(mask_of(condition) & form.mask):
        form.warp.launch.has_doubtful_nan = 1


def _any_nan(form: Form) -> None:
    _doubt_where(form, is_nan(form.operands(1)[0].read(form.type(("f32", "f64")))))


def _unequal_nans(form: Form) -> None:
    type = form.type(["f64"])
    for a, b in itertools.combinations([x.read(type) for x in form.operands(2, 3)], 2):
        _doubt_where(form, is_nan(a) & is_nan(b) & (a.code != b.code))


TABLE = [Definition("doubt.nan", _any_nan), Definition("doubt.unequal_nans", _unequal_nans)]
