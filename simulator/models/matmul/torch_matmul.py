"""PyTorch's 16-bit and int8 matrix products, as measured with PyTorch 2.11 and CUDA 13.0 on H100."""

from typing import Any, Literal

import numpy as np

from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.models.coverage import HOPPERS_LIBRARY
from zeroulp.simulator.models.matmul.gemm import gemm
from zeroulp.simulator.models.matmul.sglang_gemm_int8 import int8_shape
from zeroulp.simulator.models.matrices import Selection, new_output, require_format, select
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.oracles import Oracle, get_oracle


@checked(HOPPERS_LIBRARY)
def torch_matmul(
    a: Array,
    b: Array,
    *,
    out_dtype: Literal["f16", "bf16", "f32"] | None = None,
    split_length: int | None = None,
    arch: str = "hopper",
    rows: Selection = None,
    cols: Selection = None,
    oracle: str | Oracle = "auto",
) -> Array:
    """`torch.matmul` of two f16 or bf16 matrices. The output has their type by default.

    For few rows and a long K, cuBLAS cuts K into splits, whose length must then be given.
    """
    require_format("a", a, "f16", "bf16")
    require_format("b", b, type_name(a))
    options: dict[str, Any] = {"out_dtype": out_dtype or type_name(a), "split_length": split_length}
    return gemm(a, b, **options, arch=arch, rows=rows, cols=cols, oracle=oracle)


@checked(HOPPERS_LIBRARY)
def torch_int_mm(
    a: Array,
    b: Array,
    *,
    arch: str = "hopper",
    rows: Selection = None,
    cols: Selection = None,
    oracle: str | Oracle = "auto",
) -> Array:
    """`torch._int_mm`: the exact int32 sums of int8 products."""
    m, n, k = int8_shape(a, b)
    i, j = select("rows", rows, m), select("cols", cols, n)
    out = new_output(len(i), len(j), "f32").view(np.int32)
    form = get_oracle(oracle).for_product(out.size * k)
    form.fill(out, lambda down, across: form.exact_sums(form.take(a, i[down]), form.take(b, j[across])))
    return out
