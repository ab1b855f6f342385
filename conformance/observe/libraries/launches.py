"""The launches of library calls. Each takes the tensors of a model, on the GPU, and gives `out`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

OnGpu = Mapping[str, Any]
_GROUP_ROWS = 128
_TYPES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}


def torch_type(name: str) -> Any:
    import torch

    return getattr(torch, _TYPES.get(name, name))


def scaled_mm(x: OnGpu, *, scaling: str, out_dtype: str, fast_accum: bool) -> Any:
    import torch

    u, v = x["scale_a"], x["scale_b"]
    if scaling in ("block", "row_block"):  # PyTorch wants 1×128 scales with their rows adjacent
        u = u.T.contiguous().T
    if scaling in ("row_block", "block_row"):
        v = v.T.contiguous().T
    if scaling == "block":
        v = _over_padded_rows(v)
    if scaling == "block_row":
        u = _over_padded_rows(u)
    options = {"bias": x.get("bias"), "out_dtype": torch_type(out_dtype), "use_fast_accum": fast_accum}
    return torch._scaled_mm(x["a"], x["b"].T, u, v.T, **options)


def _over_padded_rows(scales: Any) -> Any:
    """PyTorch 2.11 demands dense 128×128 scales, but cuBLAS reads their rows as padded to a multiple of 4.

    So this view is dense in name, and its memory holds the padded rows.
    """
    import torch

    padded = torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4))
    return padded.flatten()[: scales.numel()].view(scales.shape)


def matmul(x: OnGpu, *, b_layout: str, allow_tf32: bool) -> Any:
    import torch

    a, b = x["a"], x["b"].mT.contiguous().mT if b_layout == "kn" else x["b"]
    backend = torch.backends.cuda.matmul
    before, backend.allow_tf32 = backend.allow_tf32, allow_tf32
    try:
        return torch.nn.functional.linear(a, b, x["bias"]) if "bias" in x else a @ b.mT
    finally:
        backend.allow_tf32 = before


def deep_gemm(x: OnGpu) -> Any:
    import deep_gemm as library
    import torch

    a, weights = x["a"], (x["b"], x["scale_b"])
    if "offsets" not in x:
        out = a.new_full((len(a), len(x["b"])), np.nan, dtype=torch.bfloat16)
        library.fp8_gemm_nt((a, x["scale_a"]), weights, out)
        return out
    padded, groups, rows = padded_groups(a, x["scale_a"], x["offsets"].tolist())
    out = a.new_full((len(groups), x["b"].shape[1]), np.nan, dtype=torch.bfloat16)
    library.m_grouped_fp8_gemm_nt_contiguous(padded, weights, out, groups)
    return out[rows]


def padded_groups(a: Any, scale_a: Any, offsets: Sequence[int]) -> tuple[tuple[Any, Any], Any, Any]:
    """As DeepGEMM takes groups, in whole tiles: a with its scales, each row's group or -1, and our rows."""
    import torch

    sizes = np.diff(offsets)
    groups = np.concatenate(
        [[group] * size + [-1] * (-size % _GROUP_ROWS) for group, size in enumerate(sizes)]
    )
    rows = torch.as_tensor(np.flatnonzero(groups >= 0), device=a.device)
    codes = a.new_zeros((len(groups), a.shape[1]), dtype=torch.uint8)
    scales = scale_a.new_zeros((scale_a.shape[1], len(groups))).T
    codes[rows], scales[rows] = a.view(torch.uint8), scale_a
    return (codes.view(a.dtype), scales), torch.as_tensor(groups, dtype=torch.int32, device=a.device), rows


def int_mm(x: OnGpu) -> Any:
    import torch

    return torch._int_mm(x["a"], x["b"].T)


def triton_dot(
    x: OnGpu, *, tile: tuple[int, int, int], out_dtype: str, max_num_imprecise_acc: int | None
) -> Any:
    from zeroulp.conformance.observe.libraries.triton_kernel import product

    (m, k), n = x["a"].shape, len(x["b"])
    out = x["a"].new_full((m, n), np.nan, dtype=torch_type(out_dtype))
    grid = -(-m // tile[0]), -(-n // tile[1])
    product[grid](x["a"], x["b"], out, m, n, k, *tile, max_num_imprecise_acc)
    return out


def flash_attention(x: OnGpu, *, causal: bool) -> Any:
    import torch

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(x["q"], x["k"], x["v"], is_causal=causal, enable_gqa=True)


def default_attention(x: OnGpu, *, causal: bool, is_causal: bool) -> Any:
    import torch

    q, k, v = x["q"], x["k"], x["v"]
    queries, keys = q.shape[2], k.shape[2]
    mask = q.new_ones((queries, keys), dtype=torch.bool).tril(keys - queries) if causal else None
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(q, k, v, mask, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1])
