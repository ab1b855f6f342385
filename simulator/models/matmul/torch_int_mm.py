"""PyTorch's int8 matrix product, as measured with PyTorch 2.11 and CUDA 13.0 on H100."""

from typing import Unpack

from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.coverage import HOPPERS_LIBRARY
from zeroulp.simulator.models.matmul.family import Options, product_model, product_storage, runs_product
from zeroulp.simulator.models.matmul.int8 import int8_shape
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.steps import Gemm


@runs_product(HOPPERS_LIBRARY)
def torch_int_mm(a: Array, b: Array, *, arch: str = "hopper", **_: Unpack[Options]) -> Product:
    """`torch._int_mm`: the exact int32 sums of int8 products."""
    int8_shape(a, b)
    return Product(Gemm("int32", arch), {"a": a, "b": b})


MODEL = product_model(
    "torch.int_mm",
    torch_int_mm,
    product_storage({"a b": ("int8",)}, library_takes_kn=True),
    float64=None,  # it rounds nothing
    other_names=("torch.ops.aten._int_mm",),
)
