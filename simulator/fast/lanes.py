"""A Numba type for a few dozen numbers that stay in vector registers, and its operations.

LLVM splits them into whatever vectors the machine has. Unlike Numba's scalars they never widen, and a scalar
operand takes the lanes' type. After a change here, delete Numba's cache: it watches only the callers' files.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, register_model

# As Numba picks them, and keys its cache by them.
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 64 if "+avx512f" in _FEATURES else 32
"""As many as leave registers for all that a step keeps. No bit depends on it."""

_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


class _Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"lanes of {dtype}")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager[lanes.dtype].get_value_type(), LANES))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    vector = context.get_value_type(_Lanes(signature.args[0].dtype))
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), vector.as_pointer())


@_intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """From element `at` of a contiguous array on. No bound is checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=1)

    return _Lanes(array.dtype)(array, types.intp), generate


@_intrinsic
def store(_: Any, array: Any, at: Any, x: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=1)

    return types.none(array, types.intp, x), generate


def _spread(builder: Any, x: Any) -> Any:
    if isinstance(x.type, ir.VectorType):
        return x
    first = builder.insert_element(ir.VectorType(x.type, LANES)(None), x, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


def _lanewise(emit: Callable[..., Any], *operands: Any) -> Any:
    """The signature and code of an operation whose operands and result have one type."""
    lanes = next(x for x in operands if isinstance(x, _Lanes))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *(_spread(builder, x) for x in arguments))

    return lanes(*(lanes if isinstance(x, _Lanes) else lanes.dtype for x in operands)), generate


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *operands: Any) -> Any:
        vector = operands[0].type
        kind = ir.FunctionType(vector, [vector] * len(operands))
        full_name = f"llvm.{name}.v{LANES}{vector.element.intrinsic_name}"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), operands)

    return emit


def _binary(emit: Callable[..., Any]) -> Any:
    return _intrinsic(lambda _, x, y: _lanewise(emit, x, y))


# On floats:
add, subtract = _binary(ir.IRBuilder.fadd), _binary(ir.IRBuilder.fsub)
multiply = _binary(ir.IRBuilder.fmul)
fma = _intrinsic(lambda _, x, y, z: _lanewise(_llvm("fma"), x, y, z))
multiply_add = _intrinsic(lambda _, x, y, z: _lanewise(_llvm("fmuladd"), x, y, z))  # fused if the CPU can
# On signed integers:
plus, minus = _binary(ir.IRBuilder.add), _binary(ir.IRBuilder.sub)
saturating_plus, maximum = _binary(_llvm("sadd.sat")), _binary(_llvm("smax"))
mask, either, shift_left = _binary(ir.IRBuilder.and_), _binary(ir.IRBuilder.or_), _binary(ir.IRBuilder.shl)
count_ones = _intrinsic(lambda _, x: _lanewise(_llvm("ctpop"), x))


@_intrinsic
def any_above(_: Any, x: Any, limit: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        above = builder.icmp_signed(">", arguments[0], _spread(builder, arguments[1]))
        return builder.icmp_unsigned("!=", builder.bitcast(above, ir.IntType(LANES)), ir.IntType(LANES)(0))

    return types.boolean(x, x.dtype), generate


@_intrinsic
def spread(_: Any, x: Any) -> Any:
    return _Lanes(x)(x), lambda context, builder, signature, arguments: _spread(builder, arguments[0])


@_intrinsic
def bitcast(_: Any, x: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return _Lanes(dtype.dtype)(x, dtype), generate


@_intrinsic
def convert(_: Any, x: Any, dtype: Any) -> Any:
    """As C does it: a float becomes an integer, which it must fit, by a cut toward zero."""
    source, target = x.dtype, dtype.dtype
    if isinstance(source, types.Integer):
        name = "sext" if isinstance(target, types.Integer) else "sitofp"
    else:
        name = "fptosi" if isinstance(target, types.Integer) else "fptrunc"

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, name)(arguments[0], context.get_value_type(signature.return_type))

    return _Lanes(target)(x, dtype), generate
