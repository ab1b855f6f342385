"""What float instructions and conversions do to shadows: the same, without rounding."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

from zeroulp.simulator.formats import largest_value
from zeroulp.simulator.ptx.forms import FLOATS, TYPES, Form
from zeroulp.simulator.ptx.instructions.bitwise import LOGIC
from zeroulp.simulator.ptx.instructions.floats import extreme
from zeroulp.simulator.ptx.instructions.selection import OF_FLOATS
from zeroulp.simulator.ptx.instruments import Execute
from zeroulp.simulator.ptx.jit.control import Variable, when
from zeroulp.simulator.ptx.jit.values import (
    BOOL,
    F32,
    F64,
    S64,
    Value,
    clip,
    flags_of,
    intrinsic,
    mask_of,
    maximum,
    select,
)
from zeroulp.simulator.ptx.operands import Operand
from zeroulp.simulator.ptx.rounding import is_nan, is_negative, saturated, with_sign
from zeroulp.simulator.ptx.shadows.functions import true_function
from zeroulp.simulator.ptx.shadows.notes import (
    Element,
    byte_of,
    clear,
    elements_of,
    masks_of,
    note_flip,
    read,
    write,
)
from zeroulp.simulator.ptx.shadows.state import LaunchShadows, site_of

Function = Callable[..., Value]
FUNCTIONS: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mul.scaled": lambda a, b, scale: a * b * scale,
    "fma": partial(intrinsic, "fma"),
    "mad": partial(intrinsic, "fma"),
    "div": operator.truediv,
    "rcp": lambda x: 1 / x,
    "sqrt": partial(intrinsic, "sqrt"),
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "ex2": true_function("exp2"),
    "lg2": true_function("log2"),
    "sin": true_function("sin"),
    "cos": true_function("cos"),
    "tanh": true_function("tanh"),
    "min": partial(extreme, "min"),
    "max": partial(extreme, "max"),
    "abs": abs,
    "neg": operator.neg,
    "copysign": lambda sign, x: with_sign(x, sign),
}
_OF_PREDICATES: dict[str, Function] = {"not": operator.invert, "mov": lambda x: x, **LOGIC}
_TO_WHOLE = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_NEAR_A_TIE, _NOISE = 2.0**-30, 2.0**-44


def _clamped(form: Form, function: Function) -> Function:
    """With the limits that the instruction's modifiers name. Those are meant, and are no rounding."""
    if "sat" in form.modifiers:
        return lambda *x: saturated(function(*x))
    if "relu" in form.modifiers:
        return lambda *x: select(is_nan(y := function(*x)), y, maximum(y, 0))
    return function


def _exact(form: Form, function: Function, values: Sequence[Value]) -> Value:
    """The function of the actual operands, which is needed only where the rounding is to be kept."""
    result = Variable(values[0])
    with when(site_of(form.warp).keeps_rounding):
        result.now = function(*values)
    return result.now


def _apply(
    form: Form,
    execute: Execute,
    target: Operand,
    results: Sequence[tuple[Element, Function, Sequence[tuple[Operand, Element]]]],
) -> None:
    """Each element of the target is a function of some elements of operands."""
    found = []
    for element, function, sources in results:
        values, shadows = zip(*(read(form, *source) for source in sources), strict=True)
        found.append((element, function(*shadows), _exact(form, function, values)))
    execute()
    clear(form, target)
    for element, shadow, exact in found:
        write(form, target, element, shadow, exact)


def _with_extreme_options(form: Form, function: Function) -> Function:
    def result(a: Value, b: Value) -> Value:
        x = function(a, b)
        if "xorsign" in form.modifiers:
            x = function(abs(a), abs(b))
            x = select(is_negative(a) == is_negative(b), x, -x)
        return select(is_nan(a) | is_nan(b), a + b, x) if "NaN" in form.modifiers else x

    return result


def of_floats(name: str, form: Form, execute: Execute) -> None:
    target, *sources = form.operands()
    function = _with_extreme_options(form, FUNCTIONS[name]) if name in ("min", "max") else FUNCTIONS[name]
    elements = elements_of(form.choice(FLOATS))
    _apply(
        form, execute, target, [(e, _clamped(form, function), [(x, e) for x in sources]) for e in elements]
    )


def factors(form: Form, execute: Execute) -> None:
    """Only their product matters, so the scaling that keeps them in range is left out."""
    (targets, a, b), element = form.operands(), Element(F32)
    (x, numerator), (y, divisor) = read(form, a, element), read(form, b, element)
    execute()
    for target, shadow, exact in zip(targets.items(), (numerator, 1 / divisor), (x, 1 / y), strict=True):
        clear(form, target)
        write(form, target, element, shadow, exact)


def rounding_by_addition(name: str, form: Form, execute: Execute) -> None:
    """A sum with 1.5·2^23 or so, whose low bits are then read as an integer. It is followed as it is."""
    (target, *sources), element = form.operands(), Element(F32)
    values, shadows = zip(*(read(form, x, element) for x in sources), strict=True)
    direction = _TO_WHOLE[f"{form.option(('rz', 'rm', 'rp'), 'rn')}i"]
    execute()
    clear(form, target)
    whole, own = (intrinsic(direction, FUNCTIONS[name](*x)) for x in (shadows, values))
    note_flip(form.warp, form.mask & mask_of(abs(whole - own) > 0))


def _rounded_to_whole(form: Form, direction: str, x: Value) -> Value:
    site, setting = site_of(form.warp), LaunchShadows(form.warp.launch.extra)
    near = intrinsic("roundeven", x + 0.5) - 0.5 if direction == "rni" else intrinsic("roundeven", x)
    is_tied = (abs(x - near) < _NEAR_A_TIE) & ((x != near) | (direction == "rni"))
    shift = setting.tie_shift.to(F64) * (2 * _NEAR_A_TIE)
    whole = intrinsic(_TO_WHOLE[direction], select(is_tied, x + shift, x))
    with when((form.mask & mask_of(is_tied) != 0) & (site.ties == 0)):
        site.ties = 1
    with when((form.mask & mask_of(abs(whole - x) > 0) != 0) & (site.drops_fractions == 0)):
        site.drops_fractions = 1
    return select(setting.keeps_fractions != 0, x, whole)


def conversion(form: Form, execute: Execute) -> None:
    names, (target, *sources) = (form.choice(TYPES), form.choice(TYPES)), form.operands()
    (targets, elements), direction = map(elements_of, names), form.option(_TO_WHOLE, None)
    made = targets[0]

    def converted(x: Value) -> Value:
        x = _rounded_to_whole(form, direction, x) if direction else x
        if not made.is_float:
            return select(is_nan(x), 0, clip(x, made.type.least, made.type.greatest))
        if "satfinite" in form.modifiers and made.fmt:
            largest = largest_value(made.fmt)
            return select(is_nan(x), x, clip(x, -largest, largest))
        return x

    parts = [(source, element) for source in reversed(sources) for element in elements]
    function = _clamped(form, converted) if made.is_float else converted
    _apply(form, execute, target, [(e, function, [part]) for e, part in zip(targets, parts, strict=True)])


def flipped(form: Form, predicate: Operand) -> Value:
    """The lanes in which the shadows would have given it the other value."""
    return masks_of(form.warp)[byte_of(predicate)].to(S64)


def true_predicate(form: Form, predicate: Operand) -> Value:
    return predicate.read(BOOL) ^ flags_of(flipped(form, predicate))


def set_true_predicate(form: Form, target: Operand, true: Value) -> None:
    if target.bits:
        masks, byte = masks_of(form.warp), byte_of(target)
        masks[byte] = masks[byte] & ~form.mask | mask_of(target.read(BOOL) ^ true) & form.mask


def _compared(form: Form, a: Value, b: Value) -> tuple[Value, Value]:
    """Two shadows. Where float64's own noise decides between them, the setting may instead."""
    site, noise = site_of(form.warp), abs(a) * _NOISE
    is_close = abs(a - b) < noise
    with when((form.mask & mask_of(is_close & (a != b)) != 0) & (site.close_calls == 0)):
        site.close_calls = 1
    shift = LaunchShadows(form.warp.launch.extra).tie_shift.to(F64)
    return select(is_close, a + 2 * shift * noise, a), b


def comparison(form: Form, execute: Execute) -> None:
    elements, join = elements_of(form.choice(FLOATS)), form.option(LOGIC, None)
    compare, (targets, a, b, *further) = OF_FLOATS[form.choice(OF_FLOATS)], form.operands()
    results = [
        compare(*_compared(form, read(form, a, element)[1], read(form, b, element)[1]))
        for element in elements
    ]
    results = [
        LOGIC[join](x, true_predicate(form, further[0])) if join else x for x in (*results, ~results[0])
    ]
    execute()
    for target, true in zip(targets.items(), results, strict=False):
        set_true_predicate(form, target, true)


def comparison_as_number(form: Form, execute: Execute) -> None:
    """`set`, whose result is taken as it comes."""
    form.choice(TYPES)
    (target, a, b, *further), compare = form.operands(), OF_FLOATS[form.choice(OF_FLOATS)]
    for element in elements_of(form.choice(FLOATS)):
        values, shadows = zip(read(form, a, element), read(form, b, element), strict=True)
        note_flip(form.warp, form.mask & mask_of(compare(*values) ^ compare(*shadows)))
    for predicate in further:
        note_flip(form.warp, form.mask & flipped(form, predicate))
    execute()
    clear(form, target)


def of_predicates(name: str, form: Form, execute: Execute) -> None:
    target, *sources = form.operands()
    true = _OF_PREDICATES[name](*(true_predicate(form, x) for x in sources))
    execute()
    set_true_predicate(form, target, true)


def float_selection(form: Form, execute: Execute) -> None:
    (target, a, b, predicate), (element,) = form.operands(), elements_of(form.choice(FLOATS))
    shadow = select(true_predicate(form, predicate), read(form, a, element)[1], read(form, b, element)[1])
    execute()
    clear(form, target)
    write(form, target, element, shadow)


def float_constant(form: Form, execute: Execute) -> None:
    target, source = form.operands()
    execute()
    clear(form, target)
    for element in elements_of(form.choice(FLOATS)):
        _, meant = read(form, source, element)
        write(form, target, element, meant, meant)


def guard(form: Form, execute: Execute) -> None:
    note_flip(form.warp, form.mask & flipped(form, form.operands()[0]))


def threshold(form: Form, execute: Execute) -> None:
    """Of a comparison with a constant that may have been any between two."""
    x, first, second = (read(form, operand, Element(F32))[1] for operand in form.operands())
    note_flip(form.warp, form.mask & mask_of((x >= first) == (x <= second)) & ~mask_of(is_nan(x)))
