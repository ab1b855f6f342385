"""PyTorch's FP8 matrix product, as measured with PyTorch 2.11 and CUDA 13.0 on H100."""

from typing import Any, Literal

from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.coverage import HOPPERS_LIBRARY
from zeroulp.simulator.models.matmul.gemm import BY_BLOCK, OutDtype, Scaling, gemm, scaling_mode
from zeroulp.simulator.models.matrices import Selection, as_float32, product_shape, require_format
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.oracles import Oracle

RowOrder = Literal["b_first", "a_first"]


@checked(HOPPERS_LIBRARY)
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
    scale_order: RowOrder | None = None,
    arch: str = "hopper",
    rows: Selection = None,
    cols: Selection = None,
    oracle: str | Oracle = "auto",
) -> Array:
    """`torch._scaled_mm` with a scale for each tensor, each row, or each 1×128 or 128×128 block.

    For few rows and a long K, cuBLAS cuts K into splits, whose length must then be given.
    Row scales are applied `b_first`. With cuBLAS before 12.9 PyTorch runs a CUTLASS kernel instead, which
    transposes the problem on some shapes, and `scale_order` is then `a_first` (read in its source, not run).
    """
    require_format("a", a, "e4m3", "e5m2")
    require_format("b", b, "e4m3", "e5m2")
    u, v = as_float32("scale_a", scale_a), as_float32("scale_b", scale_b)
    split = split_length is not None and split_length < product_shape(a, b)[2]
    options = recipe(torch_scaling(a, b, u, v, scaling), fast_accum, split, scale_order)
    options |= {"out_dtype": out_dtype, "split_length": split_length, "arch": arch}
    return gemm(a, b, u, v, bias, **options, rows=rows, cols=cols, oracle=oracle)


def torch_scaling(a: Array, b: Array, scale_a: Array, scale_b: Array, asked: Scaling | None) -> Scaling:
    """As `scaling_mode`, but where the shapes fit several modes, PyTorch takes the coarsest."""
    mode = scaling_mode(scale_a, scale_b, *product_shape(a, b), asked)
    if mode in ("row_block", "block_row") and scale_a.shape == (len(a), 1):
        return "row"
    return "block_row" if mode == "row_block" and len(a) == 1 else mode


def recipe(
    scaling: Scaling, fast_accum: bool, split: bool = False, scale_order: RowOrder | None = None
) -> dict[str, Any]:
    """The parameters with which `gemm` gives these bits."""
    if fast_accum and scaling in BY_BLOCK:
        raise InputError("PyTorch has no fast_accum with block scales; set fast_accum to false")
    if scale_order and scaling != "row":
        raise InputError(f"scale_order is only for row scales, but these are {scaling} scales; leave it out")
    return {
        "scaling": scaling,
        "promote_every": None if fast_accum else 128,
        "scale_order": scale_order or {"row": "b_first", "row_block": "a_first"}.get(scaling, "product"),
        "plus_zero": scaling == "tensor" and not split,
    }


def torch_scaled_mm_hazards(
    a: Array, b: Array, scale_a: ArrayLike, scale_b: ArrayLike, scaling: Scaling | None = None, **_: Any
) -> list[str]:
    u, v = as_float32("scale_a", scale_a), as_float32("scale_b", scale_b)
    of_blocks = {"block": v, "block_row": u}.get(torch_scaling(a, b, u, v, scaling))
    if of_blocks is None or len(of_blocks) < 2 or of_blocks.shape[1] % 4 == 0:
        return []
    return [
        f"K has {of_blocks.shape[1]} blocks of 128. cuBLAS reads 128×128 scales as if each row were "
        "padded to a multiple of 4, and torch._scaled_mm of PyTorch 2.11 does not pad them, so its result is "
        "wrong past the first 128 rows or columns; pad K with zeros to a multiple of 512"
    ]
