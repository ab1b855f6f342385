"""SGLang's int8 GEMM (GemmWithEpilogueVisitor): exact sums, and a visitor that turns them into floats."""

from typing import Literal, Unpack

from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.matrices import as_float32, require_format, shape_text
from zeroulp.simulator.models.coverage import Coverage
from zeroulp.simulator.models.matmul.family import LISTS, Options, product_model, runs_product
from zeroulp.simulator.models.matmul.int8 import batch_axis, batched_shape
from zeroulp.simulator.models.matmul.lmdeploy_epilogue import OutDtype
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.storage import F32_SCALES, FLOATS, SCALINGS, Storage

_ARCHITECTURES = Coverage(
    ("turing", "ampere", "ada", "hopper"),
    "exact sums and IEEE arithmetic, captured on Hopper, which alone has the variant sm90",
    (("variant", "sm90"),),
)


@runs_product(_ARCHITECTURES)
def sglang_gemm_int8(
    a: Array,
    b: Array,
    scale_a: ArrayLike,
    scale_b: ArrayLike,
    bias: Array | None = None,
    *,
    out_dtype: OutDtype | None = None,
    variant: Literal["visitor", "sm90"] = "visitor",
    arch: str = "hopper",
    **_: Unpack[Options],
) -> Product:
    """int8 GEMM with a scale for each row and column, and a bias. Any tensor may lead with a batch axis.

    `visitor` is sum·(scale_b·scale_a) + bias, unfused; `sm90` is fma(scale_a, scale_b·sum, bias). Both flush.
    The output has the bias's type by default, or else bf16.
    """
    if bias is not None:
        require_format("bias", bias, *([out_dtype] if out_dtype else ["f16", "bf16", "f32"]))
    steps = Gemm(
        out_dtype or ("bf16" if bias is None else type_name(bias)),
        arch,
        scaling=SCALINGS["row"],
        scale_order="b_first" if variant == "sm90" else "product",
        fused_bias=variant == "sm90",
        ftz=True,
    )
    m, n, _k = batched_shape(a, b)
    tensors = {"a": a, "b": b}
    for name, given, shape in (
        ("scale_a", scale_a, (m, 1)),
        ("scale_b", scale_b, (n, 1)),
        ("bias", bias, (n,)),
    ):
        if given is not None:
            x = as_float32(name, given)
            if x.shape not in (shape, shape[:1]) and x.shape[1:] != shape:
                raise InputError(
                    f"{name} is {shape_text(x)}, but must be {list(shape)}, perhaps after a batch axis"
                )
            tensors[name] = x.reshape(shape) if x.ndim == 1 else x
    if bias is not None and bias.ndim > 1 and all(x.ndim < 3 for x in tensors.values()):
        raise InputError(f"bias is {shape_text(bias)}, but must be [{n}] where nothing else has a batch axis")
    batch = batch_axis(**{name: (x, 1 if name == "bias" else 2) for name, x in tensors.items()})
    return Product(steps, tensors, batch=batch)


MODEL = product_model(
    "sglang.gemm_int8",
    sglang_gemm_int8,
    Storage({"a b": ("int8",), "bias out": FLOATS, **F32_SCALES}, LISTS, {"row": SCALINGS["row"]}),
    searched={"variant": ("visitor", "sm90")},
)
