"""8×8 matrices of 16-bit values, between shared memory and a warp's registers."""

from zeroulp.simulator.ptx.forms import Definition, Form
from zeroulp.simulator.ptx.jit.control import span, stack_room
from zeroulp.simulator.ptx.jit.records import Pointer, load, on_stack, store
from zeroulp.simulator.ptx.jit.values import LANES, U16, U32, Value, constant
from zeroulp.simulator.ptx.operands import Operand

_COUNTS = {"x1": 1, "x2": 2, "x4": 4}


def transposed(register: Value) -> Value:
    return register.view(U16).shuffled([i % 8 * 8 + i // 8 for i in range(2 * LANES)]).view(U32)


def _start(form: Form) -> bool:
    """Gives whether it transposes."""
    form.ignore("sync", "aligned")
    form.choice(["m8n8"])
    form.type(["b16"])
    form.converge()
    return form.flag("trans")


def _rows(form: Form, address: Operand, count: int, *, writes: bool) -> Pointer:
    """Each of the first lanes gives the address of one."""
    return form.locate(
        form.space(), address.address(), 16, writes=writes, mask=constant((1 << 8 * count) - 1)
    )


def _load(form: Form) -> None:
    transposes, count, (targets, address) = _start(form), _COUNTS[form.choice(_COUNTS)], form.operands(2)
    rows, room = _rows(form, address, count, writes=False), stack_room(128 * count)
    for row in span(0, 8 * count):
        store(room + 16 * row, load(rows[row], U32, 4))
    for number, target in enumerate(targets.items(count)):
        x = load(room + 128 * number, U32, LANES)
        target.write(transposed(x) if transposes else x)


def _store(form: Form) -> None:
    transposes, count, (address, sources) = _start(form), _COUNTS[form.choice(_COUNTS)], form.operands(2)
    rows = _rows(form, address, count, writes=True)
    for number, source in enumerate(sources.items(count)):
        x = on_stack(transposed(source.read(U32)) if transposes else source.read(U32))
        for row in span(0, 8):
            store(rows[8 * number + row], load(x.address + 16 * row, U32, 4))
    form.warp.cluster.progress += 1


def _move(form: Form) -> None:
    _start(form)
    form.apply(transposed, U32)


TABLE = [Definition("ldmatrix", _load), Definition("stmatrix", _store), Definition("movmatrix", _move)]
