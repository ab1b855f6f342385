"""PyTorch's 16-bit matrix product, as measured with PyTorch 2.11 and CUDA 13.0 on H100."""

from typing import Literal, Unpack

from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.matrices import require_format
from zeroulp.simulator.models.coverage import HOPPERS_LIBRARY
from zeroulp.simulator.models.matmul.family import Options, product_model, product_storage, runs_product
from zeroulp.simulator.models.matmul.product import Product, whole_steps
from zeroulp.simulator.models.matmul.scales import dense_product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.storage import HALVES


@runs_product(HOPPERS_LIBRARY)
def torch_matmul(
    a: Array,
    b: Array,
    *,
    out_dtype: Literal["f16", "bf16", "f32"] | None = None,
    split_length: int | None = None,
    arch: str = "hopper",
    **_: Unpack[Options],
) -> Product:
    """`torch.matmul` of two f16 or bf16 matrices. The output has their type by default.

    For few rows and a long K, cuBLAS cuts K into splits, whose length must then be given.
    """
    require_format("a", a, *HALVES)
    require_format("b", b, type_name(a))
    return dense_product(Gemm(out_dtype or type_name(a), arch, split_length=split_length), a, b)


MODEL = product_model(
    "torch.matmul",
    torch_matmul,
    product_storage({"a b": HALVES}, library_takes_kn=True),
    searched={"split_length": whole_steps},
    other_names=("torch.mm",),
)
