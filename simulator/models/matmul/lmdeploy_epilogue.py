"""LMDeploy's GEMM epilogue: the ordered sum over splits, then each stage in float32 with flush to zero."""

from typing import Literal, Unpack

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import as_float32, require_shape, shape_text
from zeroulp.simulator.models.codes import as_format
from zeroulp.simulator.models.coverage import ALL, SFU_TABLES, Coverage
from zeroulp.simulator.models.matmul.family import MATRICES, Options, product_model, runs_product
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.model import Tensors
from zeroulp.simulator.models.storage import FLOATS, Storage

OutDtype = Literal["f32", "f16", "bf16"]

_ARCHITECTURES = Coverage(ALL, f"IEEE arithmetic but for gated_silu: {SFU_TABLES}", (("gated_silu", True),))


@runs_product(_ARCHITECTURES)
def lmdeploy_epilogue(
    partials: Array,
    c: Array | None = None,
    scale_bias: Array | None = None,
    *,
    out_dtype: OutDtype = "f32",
    alpha: float = 1.0,
    beta: float = 0.0,
    gated_silu: bool = False,
    arch: str = "hopper",
    **_: Unpack[Options],
) -> Product:
    """The split-K sum of partials [S, M, N], then per-row scale and bias, alpha and beta, and gated SiLU."""
    sums = as_float32("partials", partials)
    if sums.ndim != 3 or not len(sums):
        raise InputError(
            f"partials is {shape_text(sums)}, but must be [splits, M, N] with at least one split"
        )
    steps = Gemm(out_dtype, arch, from_zero=True, ftz=True, alpha=alpha, beta=beta, gated_silu=gated_silu)
    return Product(
        steps, {"partials": sums, **epilogue_tensors(steps, sums.shape[1], sums.shape[2], c, scale_bias)}
    )


def epilogue_tensors(steps: Gemm, m: int, n: int, c: Array | None, scale_bias: Array | None) -> Tensors:
    """Those that the steps read, checked against M × N sums."""
    tensors = {}
    if steps.gated_silu and n % 2:
        raise InputError(f"N is {n}, but gated_silu pairs each gate with a value, so it must be even")
    if c is not None:
        require_shape("c", c, (m, n))
    if steps.reads_c:
        if c is None:
            raise InputError(f"beta is {steps.beta}, but there is no c; give c, or leave beta at 0")
        tensors["c"] = as_format("c", c, steps.out_dtype)
    if scale_bias is not None:
        require_shape("scale_bias", scale_bias, (m, 2))
        tensors["scale_bias"] = as_float32("scale_bias", scale_bias)
    return tensors


MODEL = product_model(
    "lmdeploy.epilogue",
    lmdeploy_epilogue,
    Storage({"c out": FLOATS, "scale_bias": FLOATS}, MATRICES | {"partials": 3}),
    read_only_with={"c": "beta"},
    searched={"gated_silu": (False, True)},
)
