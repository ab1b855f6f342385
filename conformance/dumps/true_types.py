"""Which format each tensor stands for: the one that is named, or else the only one that is left."""

from zeroulp.conformance.dumps.fp6 import restore_fp6
from zeroulp.conformance.dumps.interpretation import Assumption, Interpretation, Support
from zeroulp.conformance.dumps.shapes import packed_axis
from zeroulp.simulator.errors import AmbiguityError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.codes import (
    E2M1_PAIR,
    as_format,
    could_be,
    dtype_of,
    is_codes,
    is_fp6,
    is_nibbles,
    is_packed,
    is_widened,
    stored_name,
)
from zeroulp.simulator.models.model import Model
from zeroulp.simulator.models.storage import HALVES

_OTHER_OPERAND = {"a": "b", "b": "a"}


def restore_types(state: Interpretation, model: Model) -> None:
    """Give each tensor its true type, and refuse one that could have several."""
    formats = _Formats(state, model)
    while formats.infer_one():
        pass
    formats.refuse_undecided()
    order, fp6_bytes = state.values.get("nibble_order"), {}
    for name, x in state.tensors.items():
        if (format_name := formats.known.get(name)) is None:
            continue
        if is_fp6(format_name) and x.itemsize == 1 and could_be(x, format_name):
            fp6_bytes[name] = format_name
            continue
        axis = -1
        if is_nibbles(format_name) and is_packed(x, order):
            axis = packed_axis(name, state, 4)
        elif is_nibbles(format_name) and stored_name(x) == "u8" and formats.by_parameter(name):
            continue  # a capture's own form, which the model takes
        state.tensors[name] = as_format(name, x, format_name, order, axis)
    restore_fp6(state, {name: fp6_bytes[name] for name in model.inputs if name in fp6_bytes})
    formats.question_float32_operands()


class _Formats:
    """The formats that are known so far, and the tensors that are still undecided."""

    def __init__(self, state: Interpretation, model: Model) -> None:
        self.state, self.model = state, model
        groups, out_dtype = model.storage.formats, model.parameters.get("out_dtype")
        self.allowed = {name: choices for key, choices in groups.items() for name in key.split()}
        self.group = {name: key.split() for key in groups for name in key.split()}
        if out_dtype and out_dtype.choices and "out" not in self.allowed:
            stored_as = tuple(name for name in out_dtype.choices if name != "tf32")  # that is an f32
            self.allowed["out"], self.group["out"] = stored_as, ["out"]
        self.usual_out = out_dtype.default if out_dtype else "f32"
        self.known: dict[str, str] = {}
        self.undecided: list[str] = []
        for name, x in state.tensors.items():
            self._take_if_evident(name, x)

    def _take_if_evident(self, name: str, x: Array) -> None:
        stored = stored_name(x)
        if named := self.state.values.get(f"{name}_dtype"):
            self.known[name] = "f32" if named == "tf32" else named
        elif named := self.by_parameter(name):
            if could_be(x, named) or name != "c":  # a c that beta leaves unread may be anything
                self.known[name] = named
        elif name.startswith(("scale", "tensor_scale")) and stored in ("float64", "int64") and not x.ndim:
            self.state.tensors[name] = x.astype(dtype_of("f32"))  # a Python number, rounded as by a launch
            self.state.notes.append(f"{name} is a {stored} number, read as f32")
        elif x.dtype == E2M1_PAIR or (stored in self.allowed.get(name, ()) and stored not in ("f32", "u8")):
            self.known[name] = stored
        elif name == "out" and name in self.allowed and not is_codes(x):
            self._take_output_as_stored(x)
        elif name in self.allowed or stored.startswith("untyped"):
            self.undecided.append(name)

    def _take_output_as_stored(self, x: Array) -> None:
        """Its values must not narrow it, or a kernel that rounds once too often would vouch for itself."""
        allowed, stored = self.allowed["out"], stored_name(x)
        advice = "set out_dtype to the format that it was widened from"
        if stored in ("f32", "float64") and "f32" in allowed:
            self.known["out"] = "f32"
            if stored != "f32":
                self.state.notes.append(f"out is {stored}, read as f32")
            if others := self._narrower("out"):
                text = f"out is f32, but its values fit {' and '.join(others)}; {advice}, or to f32"
                self.state.assumptions.append(Assumption(text, "out_dtype", others))
        elif len(allowed) == 1:
            self.known["out"] = allowed[0]
        elif any(is_widened(x, other) for other in allowed):
            raise AmbiguityError(f"out is {stored}, but this model gives {' or '.join(allowed)}; {advice}")

    def by_parameter(self, name: str) -> str | None:
        """The format that one of the model's own parameters gives a tensor."""
        keys = (key for other in self.group.get(name, [name]) for key in (other, f"{other}_dtype"))
        values = (self.state.values.get(key) for key in keys if key in self.model.parameters)
        return next((value for value in values if isinstance(value, str)), None)

    def infer_one(self) -> bool:
        """Decide one more tensor, if that is possible. It may decide others in turn."""
        for candidates in (self._possible, self._likely):
            for name in self.undecided:
                if len(left := candidates(name)) == 1:
                    self._take(name, left[0])
                    return True
        out_is_codes = "out" in self.undecided and is_codes(self.state.tensors["out"])
        if out_is_codes and self.usual_out in self._likely("out"):
            self._take("out", self.usual_out)
            return True
        return False

    def _take(self, name: str, format_name: str) -> None:
        stored = stored_name(self.state.tensors[name])
        text = f"{name} is {stored}, read as {format_name}"
        if name == "out" and (others := tuple(x for x in self._possible(name) if x != format_name)):
            text += f"; if it is {' or '.join(others)}, set out_dtype"
            self.state.assumptions.append(Assumption(text, "out_dtype", others))
        elif stored != format_name:
            self.state.notes.append(text)
        self.known[name] = format_name
        self.undecided.remove(name)

    def _possible(self, name: str) -> list[str]:
        """The formats that a tensor could stand for. There are none for one that the model takes as it is."""
        x, group = self.state.tensors[name], self.group.get(name, [])
        stored, allowed = stored_name(x), self.allowed.get(name, ())
        if stored == "untyped (V2)" and "bf16" in self.allowed.get(name, HALVES):
            return ["bf16"]  # NumPy has f16, so this is the only 16-bit type that it forgets
        for other in group:
            if other in self.known and could_be(x, self.known[other]):
                return [self.known[other]]
        if peer := self.known.get(_OTHER_OPERAND.get(name, "")):
            allowed = tuple(other for other in allowed if dtype_of(other).itemsize == dtype_of(peer).itemsize)
        is_bytes = is_codes(x) and x.itemsize == 1
        if is_bytes and "nibble_order" in self.state.values and name not in _OTHER_OPERAND:
            allowed = tuple(filter(is_nibbles, allowed)) or allowed
        if name.startswith("scale") and "a" in self.known and not is_nibbles(self.known["a"]):
            allowed = tuple(other for other in allowed if other != "e4m3")  # only NVFP4 has such scales
        if stored in allowed or (name.startswith("scale") and "f32" in allowed and not is_codes(x)):
            return []
        if stored == "float64" and "f32" in allowed:
            return ["f32"]
        mates = [self.state.tensors[other] for other in group if other in self.undecided and other != "out"]
        left = [other for other in allowed if other != "f32" and could_be(x, other)]
        return [other for other in left if all(could_be(mate, other) for mate in mates)] or left

    def _likely(self, name: str) -> list[str]:
        """As `_possible`, but between f16 and bf16 a tensor follows the problem's other 16-bit tensors."""
        possible = self._possible(name)
        halves = {self.known[other] for other in self.known if other != "out"} & {*HALVES}
        if not (halves or is_codes(self.state.tensors[name])):  # values mean the same in either; codes do not
            halves = {self.known.get("out", "")} & {*HALVES}
        return [*halves] if {*possible} == {*HALVES} and len(halves) == 1 else possible

    def refuse_undecided(self) -> None:
        """Refuse the tensors that a setting would decide. The model refuses the others, if it must."""
        for name in self.undecided:
            x, allowed = self.state.tensors[name], self.allowed.get(name, ())
            if left := self._likely(name):
                kind = "codes" if is_codes(x) else "values widened from those"
                alike = [y for y in self.undecided if self._likely(y) and y not in self.group[name]]
                flags = " ".join(f"--set {y}_dtype={self._likely(y)[0]}" for y in (name, *alike))
                raise AmbiguityError(
                    f"{name} is {stored_name(x)}, which could be {kind} of {' or '.join(left)}; "
                    f"name its format with {name}_dtype, as in {flags}"
                )
            if stored_name(x).startswith("untyped") and (name in self.allowed or not name.startswith("out")):
                raise AmbiguityError(f"{name} is {stored_name(x)}; name its format with {name}_dtype")
            if allowed and all(is_widened(x, other) for other in allowed) and "f32" not in allowed:
                expected = self.known.get(_OTHER_OPERAND.get(name, ""), allowed[0])
                as_format(name, x, expected)  # its error names the value that does not fit

    def question_float32_operands(self) -> None:
        """Operands in float32 that no setting asked for may have been widened, even as far as float64."""
        for name in "ab":
            x = self.state.tensors.get(name)
            is_named = f"{name}_dtype" in self.state.values or self.by_parameter(name)
            if x is None or is_named or name not in self.allowed or stored_name(x) != "f32":
                return
        if (of_a := self._narrower("a")) and (of_b := self._narrower("b")):
            text = (
                f"a and b are f32, which means tf32, but the values of a fit {' or '.join(of_a)}, "
                f"and those of b {' or '.join(of_b)}; "
                "set a_dtype and b_dtype to the formats that they were widened from, or to f32"
            )
            self.state.assumptions.append(Assumption(text, "a_dtype", (), Support.NEEDS_OUTPUT))

    def _narrower(self, name: str) -> tuple[str, ...]:
        """The formats other than f32 that hold all of a tensor's values, the narrowest first."""
        x = self.state.tensors[name]
        fitting = (other for other in self.allowed[name] if other != "f32" and x.size and could_be(x, other))
        return tuple(sorted(fitting, key=lambda other: dtype_of(other).itemsize))
