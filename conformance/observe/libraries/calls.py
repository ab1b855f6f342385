"""A library's call at one shape, paired with the model that should give its bits."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zeroulp.conformance.observe.libraries import launches
from zeroulp.simulator.formats import FORMATS, Array
from zeroulp.simulator.models.storage import SCALINGS


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    def stand_in(self) -> Array:
        """Zeros that take no memory."""
        dtype = FORMATS[self.dtype].dtype if self.dtype in FORMATS else self.dtype
        return np.broadcast_to(np.zeros((), dtype), self.shape)


@dataclass(frozen=True)
class LibraryCall:
    model: str
    tensors: Mapping[str, TensorSpec]
    launch: partial[Any]
    params: Mapping[str, Any]
    package: str = "torch"

    def __str__(self) -> str:
        tensors = (f"{name} {x.dtype} {list(x.shape)}" for name, x in self.tensors.items())
        return ", ".join([*tensors, *(f"{name}={value}" for name, value in self.launch.keywords.items())])


def _operands(m: int, n: int, k: int, a: str, b: str) -> dict[str, TensorSpec]:
    return {"a": TensorSpec((m, k), a), "b": TensorSpec((n, k), b)}


def scaled_mm(
    m: int,
    n: int,
    k: int,
    scaling: str,
    out_dtype: str = "bf16",
    fast_accum: bool = False,
    bias: bool = False,
    formats: tuple[str, str] = ("e4m3", "e4m3"),
) -> LibraryCall:
    of_a, of_b = SCALINGS[scaling].shape("scale_a", m, k), SCALINGS[scaling].shape("scale_b", n, k)
    tensors = _operands(m, n, k, *formats) | {
        "scale_a": TensorSpec(of_a, "f32"),
        "scale_b": TensorSpec(of_b, "f32"),
    }
    if bias:
        tensors["bias"] = TensorSpec((n,), "f16" if out_dtype == "f16" else "bf16")
    params: dict[str, Any] = {"scaling": scaling, "out_dtype": out_dtype, "fast_accum": fast_accum}
    return LibraryCall("torch.scaled_mm", tensors, partial(launches.scaled_mm, **params), params)


def matmul(
    m: int, n: int, k: int, dtype: str, b_layout: str = "nk", bias: bool = False, batch: tuple[int, ...] = ()
) -> LibraryCall:
    """`b_layout` is how b lies in the GPU's memory, which decides the kernel. `dtype` may be tf32."""
    params = {"allow_tf32": True} if dtype == "tf32" else {}
    stored = "f32" if params else dtype
    tensors = {"a": TensorSpec((*batch, m, k), stored), "b": TensorSpec((*batch, n, k), stored)}
    if bias:
        tensors["bias"] = TensorSpec((n,), stored)
    launch = partial(launches.matmul, b_layout=b_layout, allow_tf32=bool(params))
    return LibraryCall("torch.matmul", tensors, launch, params)


def deep_gemm(m: int, n: int, k: int, groups: int | None = None) -> LibraryCall:
    tensors = dict(scaled_mm(m, n, k, "block").tensors)
    if groups:
        tensors |= {
            name: TensorSpec((groups, *tensors[name].shape), tensors[name].dtype) for name in ("b", "scale_b")
        }
        tensors["offsets"] = TensorSpec((groups + 1,), "int32")
    return LibraryCall("deepgemm.gemm_fp8", tensors, partial(launches.deep_gemm), {}, "deep_gemm")


def int_mm(m: int, n: int, k: int) -> LibraryCall:
    return LibraryCall("torch.int_mm", _operands(m, n, k, "int8", "int8"), partial(launches.int_mm), {})


def triton_dot(
    m: int,
    n: int,
    k: int,
    formats: tuple[str, str],
    tile: tuple[int, int, int],
    out_dtype: str = "f32",
    max_num_imprecise_acc: int | None = None,
) -> LibraryCall:
    params: dict[str, Any] = {"out_dtype": out_dtype, "max_num_imprecise_acc": max_num_imprecise_acc}
    launch = partial(launches.triton_dot, tile=tile, **params)
    return LibraryCall(
        "triton.dot", _operands(m, n, k, *formats), launch, params | {"block_m": tile[0]}, "triton"
    )


def flash_attention(
    batch: int,
    heads: int,
    kv_heads: int,
    queries: int,
    keys: int,
    size: int,
    dtype: str,
    causal: bool = False,
) -> LibraryCall:
    cache = TensorSpec((batch, kv_heads, keys, size), dtype)
    tensors = {"q": TensorSpec((batch, heads, queries, size), dtype), "k": cache, "v": cache}
    launch = partial(launches.flash_attention, causal=causal)
    return LibraryCall("torch.flash_attention", tensors, launch, {"causal": causal})


def default_attention(
    batch: int, heads: int, kv_heads: int, queries: int, keys: int, size: int, dtype: str, mask: str = ""
) -> LibraryCall:
    """`mask` is is_causal, or causal for a boolean tensor that is aligned bottom-right."""
    tensors = flash_attention(batch, heads, kv_heads, queries, keys, size, dtype).tensors
    masks: dict[str, Any] = {name: name == mask for name in ("causal", "is_causal")}
    launch = partial(launches.default_attention, **masks)
    return LibraryCall("torch.cudnn_attention", tensors, launch, masks | {"mask_tensor": masks["causal"]})
