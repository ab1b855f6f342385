"""PyTorch's FP8 matrix product, as measured with PyTorch 2.11 and CUDA 13.0 on H100."""

from typing import Any, Literal, Unpack

from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import as_float32, product_shape, require_format
from zeroulp.simulator.models.coverage import HOPPERS_LIBRARY
from zeroulp.simulator.models.matmul.family import Options, product_model, product_storage, runs_product
from zeroulp.simulator.models.matmul.gemm import OutDtype
from zeroulp.simulator.models.matmul.product import Product, whole_steps
from zeroulp.simulator.models.matmul.scales import Scaling, dense_product, scaling_mode
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.storage import F32_SCALES, FLOATS, FP8, SCALINGS


@runs_product(HOPPERS_LIBRARY)
def torch_scaled_mm(
    a: Array,
    b: Array,
    scale_a: ArrayLike,
    scale_b: ArrayLike,
    bias: Array | None = None,
    *,
    out_dtype: OutDtype = "bf16",
    fast_accum: bool = False,
    scaling: Scaling | None = None,
    split_length: int | None = None,
    scale_order: Literal["b_first", "a_first"] | None = None,
    arch: str = "hopper",
    **_: Unpack[Options],
) -> Product:
    """`torch._scaled_mm` with a scale for each tensor, each row, or each 1×128 or 128×128 block.

    For few rows and a long K, cuBLAS cuts K into splits, whose length must then be given.
    Row scales are applied `b_first`. With cuBLAS before 12.9 PyTorch runs a CUTLASS kernel instead, which
    transposes the problem on some shapes, and `scale_order` is then `a_first` (read in its source, not run).
    """
    require_format("a", a, *FP8)
    require_format("b", b, *FP8)
    scaling = _torch_scaling(a, b, scale_a, scale_b, scaling)
    if fast_accum and SCALINGS[scaling].depth:
        raise InputError("PyTorch has no fast_accum with block scales; set fast_accum to false")
    if scale_order and scaling != "row":
        raise InputError(f"scale_order is only for row scales, but these are {scaling} scales; leave it out")
    is_split = split_length is not None and split_length < a.shape[1]
    steps = Gemm(
        out_dtype,
        arch,
        promote_every=None if fast_accum else 128,
        split_length=split_length,
        scale_order=scale_order or {"row": "b_first", "row_block": "a_first"}.get(scaling, "product"),
        plus_zero=scaling == "tensor" and not is_split,  # cuBLAS finishes a split sum in another kernel
    )
    return dense_product(steps, a, b, scale_a, scale_b, bias, scaling)


def _torch_scaling(
    a: Array, b: Array, scale_a: ArrayLike, scale_b: ArrayLike, asked: Scaling | None
) -> Scaling:
    """As `scaling_mode`, but where the shapes fit several modes, PyTorch takes the coarsest."""
    u, v = as_float32("scale_a", scale_a), as_float32("scale_b", scale_b)
    mode = scaling_mode(u, v, *product_shape(a, b), asked)
    if mode in ("row_block", "block_row") and u.shape == (len(a), 1):
        return "row"
    return "block_row" if mode == "row_block" and len(a) == 1 else mode


def _hazards(
    a: Array, b: Array, scale_a: ArrayLike, scale_b: ArrayLike, scaling: Scaling | None = None, **_: Any
) -> list[str]:
    u, v = as_float32("scale_a", scale_a), as_float32("scale_b", scale_b)
    of_blocks = {"block": v, "block_row": u}.get(_torch_scaling(a, b, u, v, scaling))
    if of_blocks is None or len(of_blocks) < 2 or of_blocks.shape[1] % 4 == 0:
        return []
    return [
        f"K has {of_blocks.shape[1]} blocks of 128. cuBLAS reads 128×128 scales as if each row were "
        "padded to a multiple of 4, and torch._scaled_mm of PyTorch 2.11 does not pad them, so its result is "
        "wrong past the first 128 rows or columns; pad K with zeros to a multiple of 512"
    ]


MODEL = product_model(
    "torch.scaled_mm",
    torch_scaled_mm,
    product_storage(
        {"a": FP8, "b": FP8, **F32_SCALES, "bias": FLOATS},
        SCALINGS,
        library_takes_kn=True,
        not_for_both=("e5m2",),
    ),
    hazards=_hazards,
    searched={
        "fast_accum": (False, True),
        "split_length": whole_steps,
        "scale_order": (None, "a_first", "b_first"),
    },
    other_names=("torch.ops.aten._scaled_mm",),
)
