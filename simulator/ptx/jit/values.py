"""Symbolic numbers, alone or one for each lane. Their operators emit LLVM instructions.

Nothing widens or rounds unasked: integers wrap, a Python number takes the type of the other operand, and
floats follow IEEE 754 with no contraction. Of two integer types the wider wins.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from llvmlite import ir

LANES = 32
ALL_LANES = (1 << LANES) - 1
BUILDER: ContextVar[Any] = ContextVar("the function that is being written")


@dataclass(frozen=True)
class Type:
    kind: Literal["u", "s", "f"]
    bits: int

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def unsigned(self) -> "Type":
        return Type("u", self.bits)

    @property
    def least(self) -> int:
        return -(1 << self.bits - 1) if self.kind == "s" else 0

    @property
    def greatest(self) -> int:
        return self.least + (1 << self.bits) - 1

    def in_llvm(self, lanes: int = 1) -> Any:
        one = (
            {32: ir.FloatType(), 64: ir.DoubleType()}[self.bits]
            if self.kind == "f"
            else ir.IntType(self.bits)
        )
        return one if lanes == 1 else ir.VectorType(one, lanes)


BOOL, U8, U16, U32, U64 = (Type("u", bits) for bits in (1, 8, 16, 32, 64))
S8, S16, S32, S64 = (Type("s", bits) for bits in (8, 16, 32, 64))
F32, F64 = Type("f", 32), Type("f", 64)

Number: TypeAlias = "Value | int | float"


def _arithmetic(unsigned: str, signed: str, floating: str, *, reflected: bool = False) -> Any:
    def operator(self: "Value", other: Number) -> "Value":
        x, y = alike(other, self) if reflected else alike(self, other)
        name = {"u": unsigned, "s": signed, "f": floating}[x.type.kind]
        return Value(getattr(BUILDER.get(), name)(x.llvm, y.llvm), x.type)

    return operator


def _comparison(sign: str) -> Any:
    def operator(self: "Value", other: Number) -> "Value":
        x, y = alike(self, other)
        of_floats = "fcmp_unordered" if sign == "!=" else "fcmp_ordered"
        name = {"u": "icmp_unsigned", "s": "icmp_signed", "f": of_floats}[x.type.kind]
        return Value(getattr(BUILDER.get(), name)(sign, x.llvm, y.llvm), BOOL)

    return operator


class _Operator(Protocol):
    def __call__(self, other: Number, /) -> "Value": ...


class Value:
    """A shift must stay below the width, and a divisor must not be 0."""

    def __init__(self, llvm: Any, type: Type) -> None:
        self.llvm, self.type = llvm, type

    __add__: _Operator = _arithmetic("add", "add", "fadd")
    __radd__: _Operator = _arithmetic("add", "add", "fadd", reflected=True)
    __sub__: _Operator = _arithmetic("sub", "sub", "fsub")
    __rsub__: _Operator = _arithmetic("sub", "sub", "fsub", reflected=True)
    __mul__: _Operator = _arithmetic("mul", "mul", "fmul")
    __rmul__: _Operator = _arithmetic("mul", "mul", "fmul", reflected=True)
    __truediv__: _Operator = _arithmetic("", "", "fdiv")
    __rtruediv__: _Operator = _arithmetic("", "", "fdiv", reflected=True)
    __floordiv__: _Operator = _arithmetic("udiv", "sdiv", "")
    """Toward zero, as in C."""
    __mod__: _Operator = _arithmetic("urem", "srem", "")
    __and__: _Operator = _arithmetic("and_", "and_", "")
    __or__: _Operator = _arithmetic("or_", "or_", "")
    __ror__: _Operator = _arithmetic("or_", "or_", "", reflected=True)
    __xor__: _Operator = _arithmetic("xor", "xor", "")
    __lshift__: _Operator = _arithmetic("shl", "shl", "")
    __rlshift__: _Operator = _arithmetic("shl", "shl", "", reflected=True)
    __rshift__: _Operator = _arithmetic("lshr", "ashr", "")
    __rrshift__: _Operator = _arithmetic("lshr", "ashr", "", reflected=True)
    __lt__: _Operator = _comparison("<")
    __le__: _Operator = _comparison("<=")
    __gt__: _Operator = _comparison(">")
    __ge__: _Operator = _comparison(">=")
    __eq__: _Operator = _comparison("==")  # type: ignore[assignment]
    __ne__: _Operator = _comparison("!=")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a symbolic value has no truth yet; use `when` or `select`")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        return Value(BUILDER.get().fneg(self.llvm), self.type) if self.type.kind == "f" else 0 - self

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self) if self.type.kind == "f" else select(self < 0, -self, self)

    def __getitem__(self, lane: Number) -> "Value":
        return Value(BUILDER.get().extract_element(self.llvm, as_value(lane).llvm), self.type)

    @property
    def lanes(self) -> int:
        return int(getattr(self.llvm.type, "count", 1))

    @property
    def code(self) -> "Value":
        """Its bits, as an unsigned integer."""
        return self.view(self.type.unsigned)

    def view(self, type: Type) -> "Value":
        """The same bits. With another width there are more lanes or fewer, the low part first."""
        lanes = self.lanes * self.type.bits // type.bits
        return Value(BUILDER.get().bitcast(self.llvm, type.in_llvm(lanes)), type)

    def to(self, type: Type) -> "Value":
        """As a cast in C. A float must fit the integer that it is cut to."""
        own, wider = self.type, type.bits > self.type.bits
        if own.kind == "f":
            name = {"u": "fptoui", "s": "fptosi", "f": "fpext" if wider else "fptrunc"}[type.kind]
        elif type.kind == "f":
            name = "sitofp" if own.kind == "s" else "uitofp"
        else:
            name = "trunc" if not wider else "sext" if own.kind == "s" else "zext"
        target = type.in_llvm(self.lanes)
        return Value(
            self.llvm if target == self.llvm.type else getattr(BUILDER.get(), name)(self.llvm, target), type
        )

    def spread(self, lanes: int = LANES) -> "Value":
        """One number in every lane."""
        if self.lanes == lanes:
            return self
        builder = BUILDER.get()
        first = builder.insert_element(self.type.in_llvm(lanes)(None), self.llvm, S32.in_llvm()(0))
        return Value(builder.shuffle_vector(first, first, S32.in_llvm(lanes)(None)), self.type)

    def with_lane(self, lane: int, x: "Value") -> "Value":
        return Value(BUILDER.get().insert_element(self.llvm, x.llvm, S32.in_llvm()(lane)), self.type)

    def shuffled(self, sources: Sequence[int]) -> "Value":
        return Value(BUILDER.get().shuffle_vector(self.llvm, self.llvm, by_lane(sources).llvm), self.type)


def constant(number: float, type: Type = S64) -> Value:
    return Value(type.in_llvm()(float(number) if type.kind == "f" else int(number) % (1 << type.bits)), type)


def by_lane(numbers: Sequence[int], type: Type = U32) -> Value:
    return Value(type.in_llvm(len(numbers))(list(numbers)), type)


def lane_numbers() -> Value:
    return by_lane(range(LANES))


def as_value(x: Number, type: Type = S64) -> Value:
    return x if isinstance(x, Value) else constant(x, type)


def alike(*numbers: Number) -> list[Value]:
    """With one type, and one count of lanes."""
    values = [x for x in numbers if isinstance(x, Value)]
    type = max((x.type for x in values), key=lambda type: type.bits, default=S64)
    if any(x.type != type and "f" in (x.type.kind, type.kind) for x in values):
        raise TypeError("a float is never converted unasked")
    lanes = max((x.lanes for x in values), default=1)
    return [as_value(x, type).to(type).spread(lanes) for x in numbers]


def select(condition: Value, yes: Number, no: Number) -> Value:
    x, y = alike(yes, no)
    x, y = (side.spread(max(side.lanes, condition.lanes)) for side in (x, y))
    return Value(BUILDER.get().select(condition.llvm, x.llvm, y.llvm), x.type)


def interleaved(parts: Sequence[Value]) -> Value:
    """The first lane of each, then the second of each, and so on. Their count is a power of two."""
    if len(parts) == 1:
        return parts[0]
    even, odd = interleaved(parts[::2]), interleaved(parts[1::2])
    order = by_lane([place // 2 + place % 2 * even.lanes for place in range(2 * even.lanes)])
    return Value(BUILDER.get().shuffle_vector(even.llvm, odd.llvm, order.llvm), even.type)


def joined(parts: Sequence[Value]) -> Value:
    """All lanes of the first, then those of the second, and so on. Their count is a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    order = by_lane(range(2 * low.lanes))
    return Value(BUILDER.get().shuffle_vector(low.llvm, high.llvm, order.llvm), low.type)


def minimum(x: Number, y: Number) -> Value:
    """`y` if either is NaN."""
    first, second = alike(x, y)
    return select(first < second, first, second)


def maximum(x: Number, y: Number) -> Value:
    """`y` if either is NaN."""
    first, second = alike(x, y)
    return select(first > second, first, second)


def clip(x: Value, least: Number, greatest: Number) -> Value:
    """`least` for NaN."""
    return minimum(maximum(x, least), greatest)


def call_llvm(name: str, result: Any, *arguments: Any) -> Any:
    builder = BUILDER.get()
    signature = ir.FunctionType(result, [x.type for x in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def call_c(name: str, *operands: Value) -> Value:
    """A function of the C library on single doubles, such as `erf`."""
    return Value(call_llvm(name, F64.in_llvm(), *(x.llvm for x in operands)), F64)


def _suffix(x: Value) -> str:
    return f"{f'v{x.lanes}' if x.lanes > 1 else ''}{'f' if x.type.kind == 'f' else 'i'}{x.type.bits}"


def intrinsic(name: str, *operands: Number) -> Value:
    """One of LLVM's whose operands and result have one type, such as `fma`, `trunc` or `ctpop`."""
    first, *_ = values = alike(*operands)
    flags = [constant(0, BOOL).llvm] if name in ("ctlz", "cttz") else []  # 0 gives the width
    call = call_llvm(f"llvm.{name}.{_suffix(first)}", first.llvm.type, *(x.llvm for x in values), *flags)
    return Value(call, first.type)


def reduced(name: str, x: Value) -> Value:
    """Over the lanes of an integer, by `add`, `and`, `or`, `xor`, `smin`, `smax`, `umin` or `umax`."""
    return Value(call_llvm(f"llvm.vector.reduce.{name}.{_suffix(x)}", x.type.in_llvm(), x.llvm), x.type)


def mask_of(flags: Value) -> Value:
    """A bit for each lane."""
    return flags.spread().view(U32).to(S64)


def flags_of(mask: Value) -> Value:
    return mask.to(U32) & by_lane([1 << lane for lane in range(LANES)]) != 0
