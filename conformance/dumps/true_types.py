"""Which format each tensor stands for: the one that is named, or else the only one that is left."""

from collections.abc import Mapping

from zeroulp.simulator.errors import AmbiguityError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.storage.codes import (
    E2M1_PAIR,
    as_format,
    could_be,
    dtype_of,
    is_codes,
    is_nibbles,
    is_packed,
    is_widened,
    stored_name,
)
from zeroulp.simulator.models.storage.records import HALVES, Doubt, Restored
from zeroulp.simulator.models.storage.shapes import packed_axis

_PEERS = {"a": "b", "b": "a"}


def restore_types(state: Restored, formats: Mapping[str, tuple[str, ...]], usual_out: str | None) -> None:
    """`usual_out` is the default of the model's `out_dtype`."""
    choice = _Choice(state, formats, usual_out)
    while choice.settle_one():
        pass
    choice.refuse_the_rest()
    order = state.given("nibble_order")
    for name, x in state.tensors.items():
        if (format_name := choice.known.get(name)) is None:
            continue
        axis = -1
        if is_nibbles(format_name) and is_packed(x, order):
            axis = packed_axis(name, state)
        elif is_nibbles(format_name) and stored_name(x) == "u8" and choice.by_parameter(name):
            continue  # a capture's own form, which the model takes
        state.tensors[name] = as_format(name, x, format_name, order, axis)
    choice.doubt_float32()


class _Choice:
    def __init__(
        self, state: Restored, formats: Mapping[str, tuple[str, ...]], usual_out: str | None
    ) -> None:
        self.state, self.usual_out = state, usual_out
        self.allowed = {name: choices for key, choices in formats.items() for name in key.split()}
        self.group = {name: key.split() for key in formats for name in key.split()}
        self.known: dict[str, str] = {}
        self.open: list[str] = []
        self.inferred: list[str] = []
        for name, x in state.tensors.items():
            stored = stored_name(x)
            if named := state.given(f"{name}_dtype"):
                self.known[name] = "f32" if named == "tf32" else named
            elif named := self.by_parameter(name):
                if could_be(x, named) or name != "c":  # a c that beta leaves unread may be anything
                    self.known[name] = named
            elif name.startswith("scale") and stored in ("float64", "int64") and not x.ndim:
                state.tensors[name] = x.astype(dtype_of("f32"))  # a Python number, rounded as by a launch
                state.notes.append(f"{name} is a {stored} number, read as f32")
            elif x.dtype == E2M1_PAIR or (
                stored in self.allowed.get(name, ()) and stored not in ("f32", "u8")
            ):
                self.known[name] = stored
            elif name == "out" and name in self.allowed and not is_codes(x):
                self._take_output_as_stored(stored)
            elif name in self.allowed or stored.startswith("untyped"):
                self.open.append(name)

    def _take_output_as_stored(self, stored: str) -> None:
        """Its values must not narrow it, or a kernel that rounds once too often would vouch for itself."""
        allowed, x = self.allowed["out"], self.state.tensors["out"]
        if stored in ("f32", "float64") and "f32" in allowed:
            self.known["out"] = "f32"
            if stored != "f32":
                self.state.notes.append(f"out is {stored}, read as f32")
            if others := _narrower(x, allowed):
                text = (
                    f"out is f32, but its values fit {' and '.join(others)}; "
                    "set out_dtype to the format that it was widened from, or to f32"
                )
                self.state.doubts.append(Doubt(text, tuple({"out_dtype": other} for other in others)))
        elif len(allowed) == 1:
            self.known["out"] = allowed[0]
        elif any(is_widened(x, other) for other in allowed):
            raise AmbiguityError(
                f"out is {stored}, but this model gives {' or '.join(allowed)}; "
                "set out_dtype to the format that it was widened from"
            )

    def by_parameter(self, name: str) -> str | None:
        """The format that one of the model's own parameters gives it."""
        names = (key for other in self.group.get(name, [name]) for key in (other, f"{other}_dtype"))
        return next((value for key in names if isinstance(value := self.state.params.get(key), str)), None)

    def settle_one(self) -> bool:
        for loosely in (False, True):
            for name in self.open:
                if len(left := self._left(name, loosely)) == 1:
                    self._take(name, left[0])
                    return True
        if (
            "out" in self.open
            and self.usual_out in self._left("out", True)
            and is_codes(self.state.tensors["out"])
        ):
            self._take("out", str(self.usual_out))
            return True
        return False

    def _take(self, name: str, format_name: str) -> None:
        x = self.state.tensors[name]
        text = f"{name} is {stored_name(x)}, read as {format_name}"
        if name == "out" and (others := [other for other in self._left(name, False) if other != format_name]):
            alternatives = tuple({"out_dtype": other} for other in others)
            self.state.doubts.append(
                Doubt(f"{text}; if it is {' or '.join(others)}, set out_dtype", alternatives)
            )
        elif stored_name(x) != format_name:
            self.state.notes.append(text)
        self.known[name] = format_name
        self.open.remove(name)
        self.inferred.append(name)

    def _left(self, name: str, loosely: bool) -> list[str]:
        """The formats that it could stand for. None are left for one that the model takes as it is."""
        x, stored = self.state.tensors[name], stored_name(self.state.tensors[name])
        if stored == "untyped (V2)" and "bf16" in self.allowed.get(name, HALVES):
            return ["bf16"]  # NumPy has f16, so this is the only 16-bit type that it forgets
        allowed, group = self.allowed.get(name, ()), self.group.get(name, [])
        shared = [
            self.known[other] for other in group if other in self.known and could_be(x, self.known[other])
        ]
        if shared:
            return shared[:1]
        if peer := self.known.get(_PEERS.get(name, "")):
            allowed = tuple(other for other in allowed if dtype_of(other).itemsize == dtype_of(peer).itemsize)
        if is_codes(x) and x.itemsize == 1 and self.state.given("nibble_order") and name not in _PEERS:
            allowed = tuple(filter(is_nibbles, allowed)) or allowed
        if name.startswith("scale") and "a" in self.known and not is_nibbles(self.known["a"]):
            allowed = tuple(other for other in allowed if other != "e4m3")  # only NVFP4 has such scales
        if stored in allowed or (name.startswith("scale") and "f32" in allowed and not is_codes(x)):
            return []
        if stored == "float64" and "f32" in allowed:
            return ["f32"]
        mates = [self.state.tensors[other] for other in group if other in self.open and other != "out"]
        left = [other for other in allowed if other != "f32" and could_be(x, other)]
        left = [other for other in left if all(could_be(mate, other) for mate in mates)] or left
        halves = {self.known[other] for other in self.known if other != "out"} & {*HALVES}
        if not (halves or is_codes(x)):  # values mean the same in either, but codes do not
            halves = {self.known.get("out", "")} & {*HALVES}
        return [*halves] if loosely and {*left} == {*HALVES} and len(halves) == 1 else left

    def refuse_the_rest(self) -> None:
        """The model refuses what is left after this, if it must."""
        for name in self.open:
            x, allowed = self.state.tensors[name], self.allowed.get(name, ())
            if left := self._left(name, True):
                kind = "codes" if is_codes(x) else "values widened from those"
                alike = [
                    other for other in self.open if self._left(other, True) and other not in self.group[name]
                ]
                raise AmbiguityError(
                    f"{name} is {stored_name(x)}, which could be {kind} of {' or '.join(left)}; "
                    f"name its format with {name}_dtype, as in --set {name}_dtype={left[0]}"
                    + "".join(f" --set {other}_dtype={self._left(other, True)[0]}" for other in alike)
                )
            if stored_name(x).startswith("untyped") and (name in self.allowed or not name.startswith("out")):
                raise AmbiguityError(f"{name} is {stored_name(x)}; name its format with {name}_dtype")
            if allowed and all(is_widened(x, other) for other in allowed) and "f32" not in allowed:
                as_format(name, x, self.known.get(_PEERS.get(name, ""), allowed[0]))  # it names the value

    def doubt_float32(self) -> None:
        """Float32 that no setting asked for, and that may have been widened, even as far as float64."""
        tensors = self.state.tensors
        plain = [name for name in (*self.open, *self.inferred) if stored_name(tensors[name]) == "f32"]
        if (
            {"a", "b"} <= {*plain}
            and (of_a := _narrower(tensors["a"], self.allowed["a"]))
            and (of_b := _narrower(tensors["b"], self.allowed["b"]))
        ):
            text = (
                f"a and b are f32, which means tf32, but the values of a fit {' or '.join(of_a)}, "
                f"and those of b {' or '.join(of_b)}; "
                "set a_dtype and b_dtype to the formats that they were widened from, or to f32"
            )
            self.state.doubts.append(Doubt(text, needs_evidence=True))


def _narrower(x: Array, allowed: tuple[str, ...]) -> list[str]:
    """The formats other than f32 that hold all its values, the narrowest first."""
    fits = (other for other in allowed if other != "f32" and x.size and could_be(x, other))
    return sorted(fits, key=lambda other: dtype_of(other).itemsize)
