"""The general matrix product, of which the other GEMM models are presets."""

from dataclasses import replace
from typing import Literal, Unpack, get_args

from numpy.typing import ArrayLike

from zeroulp.simulator.architectures import Accumulator, Instruction
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.models.codes import is_nibbles
from zeroulp.simulator.models.coverage import EVERY_TENSOR_CORE
from zeroulp.simulator.models.matmul.family import Options, product_model, product_storage, runs_product
from zeroulp.simulator.models.matmul.product import Product, whole_steps
from zeroulp.simulator.models.matmul.scales import Scaling, dense_product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.matmul.weights import weights_of
from zeroulp.simulator.models.storage import ANY_OPERAND, F32_SCALES, FLOATS, HALVES, SCALINGS

OutDtype = Literal["f32", "f16", "bf16", "e4m3", "e5m2"]
ScaleOrder = Literal["product", "a_first", "b_first"]


@runs_product(EVERY_TENSOR_CORE)
def gemm(
    a: Array,
    b: Array,
    scale_a: ArrayLike | None = None,
    scale_b: ArrayLike | None = None,
    bias: Array | None = None,
    zero_b: Array | None = None,
    g_idx: Array | None = None,
    *,
    out_dtype: OutDtype = "f32",
    promote_every: int | None = None,
    split_length: int | None = None,
    scaling: Scaling | None = None,
    block: tuple[int, int] | None = None,
    scale_order: ScaleOrder = "product",
    fused: bool = True,
    fused_bias: bool = False,
    plus_zero: bool = False,
    ftz: bool = False,
    accumulator: Accumulator = "f32",
    instruction: Instruction | None = None,
    arch: str = "hopper",
    **_: Unpack[Options],
) -> Product:
    """a·bᵀ on tensor cores, with the choices that correct kernels make differently as parameters.

    K is cut into splits of `split_length`, and each split into chains of `promote_every`. Chains are added
    in order in float32, and then so are the splits. Tensor and row scales multiply the total; block scales
    multiply each chain as it is added. Then the bias is added, and the result is rounded once to `out_dtype`.

    With a 16-bit `a`, a 4-bit `b` is weights: each is (code − zero)·scale, rounded to the type of `a`.
    """
    steps = Gemm(
        out_dtype,
        arch,
        instruction,
        accumulator,
        promote_every=promote_every,
        split_length=split_length,
        scale_order=scale_order,
        fused=fused,
        fused_bias=fused_bias,
        plus_zero=plus_zero,
        ftz=ftz,
    )
    if zero_b is None and g_idx is None and not (type_name(a) in HALVES and is_nibbles(type_name(b))):
        return dense_product(steps, a, b, scale_a, scale_b, bias, scaling, block)
    if scale_a is not None or scaling:
        raise InputError("4-bit weights take scale_b alone; leave scale_a and scaling out")
    weights = weights_of(a, b, scale_b, zero_b, g_idx, block)
    return dense_product(replace(steps, weights=weights), a, weights.shared_values(), bias=bias)


MODEL = product_model(
    "gemm",
    gemm,
    product_storage(
        {"a": ANY_OPERAND, "b": ANY_OPERAND, **F32_SCALES, "bias": FLOATS}, SCALINGS, takes_weights=True
    ),
    searched={
        "scale_order": get_args(ScaleOrder),
        "fused": (True, False),
        **dict.fromkeys(("fused_bias", "plus_zero", "ftz"), (False, True)),
        **dict.fromkeys(("promote_every", "split_length"), whole_steps),
    },
)
