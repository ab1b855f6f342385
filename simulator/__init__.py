"""The oracle: formats, instructions, layouts and a model for each kernel, as functions on NumPy arrays."""

from zeroulp.simulator.float_mode import default_mode

with default_mode():
    from zeroulp.simulator.attention_layouts import paged_cache, simt_attention
    from zeroulp.simulator.banks import bank_conflicts
    from zeroulp.simulator.errors import InputError
    from zeroulp.simulator.float32 import add, fma, mul
    from zeroulp.simulator.formats import FORMATS, Format, pack_nibbles, round_to, unpack_nibbles
    from zeroulp.simulator.instructions import chain
    from zeroulp.simulator.layouts import Descriptor, Layout, swizzle, wgmma_accumulator
    from zeroulp.simulator.logarithms import lg2, logf
    from zeroulp.simulator.mma_layouts import (
        Rearrangement,
        ldmatrix,
        mma_fragment,
        stmatrix,
        threadblock_swizzle,
    )
    from zeroulp.simulator.models import Model, register_model
    from zeroulp.simulator.models.convert import convert
    from zeroulp.simulator.models.gemm import gemm
    from zeroulp.simulator.models.lmdeploy_decode_attention import lmdeploy_decode_attention
    from zeroulp.simulator.models.lmdeploy_epilogue import lmdeploy_epilogue
    from zeroulp.simulator.models.lmdeploy_gemm import lmdeploy_gemm
    from zeroulp.simulator.models.lmdeploy_gemm_fp8 import lmdeploy_gemm_fp8
    from zeroulp.simulator.models.lmdeploy_quantize_fp8 import lmdeploy_quantize_fp8
    from zeroulp.simulator.models.lmdeploy_quantize_kv import dequantize_kv, lmdeploy_quantize_kv
    from zeroulp.simulator.models.mma import mma
    from zeroulp.simulator.models.mx_gemm import mx_gemm
    from zeroulp.simulator.models.sfu import sfu
    from zeroulp.simulator.models.sglang_gemm_int8 import Visit, gemm_int8_with_visitor, sglang_gemm_int8
    from zeroulp.simulator.models.torch_flash_attention import torch_flash_attention
    from zeroulp.simulator.models.torch_matmul import torch_int_mm, torch_matmul
    from zeroulp.simulator.models.torch_scaled_mm import torch_scaled_mm
    from zeroulp.simulator.models.triton_dot import triton_dot
    from zeroulp.simulator.scaled_gmma import ScaledGmma
    from zeroulp.simulator.scheduler import v5_schedule
    from zeroulp.simulator.softmax import SoftmaxState, merge_splits, merge_streams, online_softmax
    from zeroulp.simulator.special_functions import ex2, exp2f, expf, rcp

__all__ = [
    "FORMATS",
    "Descriptor",
    "Format",
    "InputError",
    "Layout",
    "Model",
    "Rearrangement",
    "ScaledGmma",
    "SoftmaxState",
    "Visit",
    "add",
    "bank_conflicts",
    "chain",
    "convert",
    "dequantize_kv",
    "ex2",
    "exp2f",
    "expf",
    "fma",
    "gemm",
    "gemm_int8_with_visitor",
    "ldmatrix",
    "lg2",
    "lmdeploy_decode_attention",
    "lmdeploy_epilogue",
    "lmdeploy_gemm",
    "lmdeploy_gemm_fp8",
    "lmdeploy_quantize_fp8",
    "lmdeploy_quantize_kv",
    "logf",
    "merge_splits",
    "merge_streams",
    "mma",
    "mma_fragment",
    "mul",
    "mx_gemm",
    "online_softmax",
    "pack_nibbles",
    "paged_cache",
    "rcp",
    "register_model",
    "round_to",
    "sfu",
    "sglang_gemm_int8",
    "simt_attention",
    "stmatrix",
    "swizzle",
    "threadblock_swizzle",
    "torch_flash_attention",
    "torch_int_mm",
    "torch_matmul",
    "torch_scaled_mm",
    "triton_dot",
    "unpack_nibbles",
    "v5_schedule",
    "wgmma_accumulator",
]
