"""PyTorch's matrix product, as measured with PyTorch 2.11 and CUDA 13.0 on H100 and H200."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, Unpack

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import F32, Array, type_name
from zeroulp.simulator.matrices import require_format
from zeroulp.simulator.models.coverage import HOPPERS_LIBRARY
from zeroulp.simulator.models.matmul import cublas
from zeroulp.simulator.models.matmul.batches import batched_product
from zeroulp.simulator.models.matmul.family import Options, product_model, product_storage, runs_product
from zeroulp.simulator.models.matmul.product import Product, whole_steps
from zeroulp.simulator.models.matmul.steps import Gemm, Reduction
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.models.storage import FLOATS


@runs_product(HOPPERS_LIBRARY)
def torch_matmul(
    a: Array,
    b: Array,
    bias: Array | None = None,
    *,
    out_dtype: Literal["f16", "bf16", "f32"] | None = None,
    allow_tf32: bool = False,
    kernel: cublas.Kernel | None = None,
    tile_k: int | None = None,
    lanes: int | None = None,
    split_length: int | None = None,
    reduction: Reduction = "f32",
    arch: str = "hopper",
    **_: Unpack[Options],
) -> Product:
    """`torch.matmul`, `bmm` and `F.linear` in f16, bf16 or f32, for a [..., M, K] and b [..., N, K].

    The output has the operands' type by default. The other parameters are cuBLAS's own choices for a shape,
    which `identify` finds. Without them the product is one chain: of `wgmma` steps, or in float32 without
    `allow_tf32`, of fused multiply-adds.
    """
    require_format("a", a, *FLOATS)
    require_format("b", b, type_name(a))
    is_f32 = a.dtype == F32.dtype
    kernel = kernel or ("sgemm" if is_f32 and not allow_tf32 else "wgmma")
    steps = Gemm(out_dtype or type_name(a), arch, split_length=split_length, reduction=reduction)
    if is_f32 and kernel in cublas.ON_TENSOR_CORES:
        if not allow_tf32:
            raise InputError(f"the kernel {kernel} rounds f32 operands to tf32; set allow_tf32 to true")
        steps = replace(steps, as_operand=cublas.nearest_tf32)
    return batched_product(cublas.kernel_steps(steps, kernel, tile_k, lanes), a, b, bias)


def _recipes(problem: Problem) -> Iterator[cublas.Recipe]:
    a, b = problem.plan.tensors["a"], problem.plan.tensors["b"]
    return cublas.recipes(a.shape[-2], b.shape[-2], a.shape[-1], a.itemsize, "bias" in problem.inputs)


MODEL = product_model(
    "torch.matmul",
    torch_matmul,
    product_storage({"a b": FLOATS, "bias": FLOATS}, has_batches=True, library_takes_kn=True),
    searched={
        "allow_tf32": (False,),
        **dict.fromkeys(("kernel", "tile_k", "lanes"), (None,)),
        "reduction": ("f32",),
        "split_length": whole_steps,
    },
    recipes=_recipes,
    other_names=(
        *("torch.mm", "torch.bmm", "torch.addmm", "torch.linear"),
        *("f.linear", "torch.nn.functional.linear", "torch.nn.linear"),
    ),
)
