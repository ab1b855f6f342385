"""The oracle: formats, instructions, layouts and a model for each kernel, as functions on NumPy arrays."""

from zeroulp.simulator.float_mode import default_mode

with default_mode():
    from zeroulp.simulator.arithmetic.half import ex2_16, tanh16
    from zeroulp.simulator.arithmetic.logarithms import lg2, logf
    from zeroulp.simulator.arithmetic.special_functions import (
        div_approx,
        div_full,
        ex2,
        exp2f,
        expf,
        rcp,
        rsqrt,
        sqrt,
    )
    from zeroulp.simulator.arithmetic.trigonometry import cos, sin, tanh
    from zeroulp.simulator.errors import InputError
    from zeroulp.simulator.formats import FORMATS, Format, pack_fp6, pack_nibbles, unpack_fp6, unpack_nibbles
    from zeroulp.simulator.layouts.attention import paged_cache, simt_attention
    from zeroulp.simulator.layouts.banks import bank_conflicts
    from zeroulp.simulator.layouts.core import Descriptor, Layout, swizzle, wgmma_accumulator
    from zeroulp.simulator.layouts.mma import (
        Rearrangement,
        ldmatrix,
        mma_fragment,
        stmatrix,
        threadblock_swizzle,
    )
    from zeroulp.simulator.layouts.scaled_gmma import ScaledGmma
    from zeroulp.simulator.layouts.scheduler import v5_schedule
    from zeroulp.simulator.models.attention.attention import attention
    from zeroulp.simulator.models.attention.lmdeploy_decode_attention import lmdeploy_decode_attention
    from zeroulp.simulator.models.attention.softmax import (
        SoftmaxState,
        merge_splits,
        merge_streams,
        online_softmax,
    )
    from zeroulp.simulator.models.attention.torch_cudnn_attention import torch_cudnn_attention
    from zeroulp.simulator.models.attention.torch_flash_attention import torch_flash_attention
    from zeroulp.simulator.models.elementwise.convert import convert
    from zeroulp.simulator.models.elementwise.sfu import sfu
    from zeroulp.simulator.models.matmul.deepgemm_gemm_fp8 import deepgemm_gemm_fp8
    from zeroulp.simulator.models.matmul.gemm import gemm
    from zeroulp.simulator.models.matmul.int8 import Visit, gemm_int8_with_visitor
    from zeroulp.simulator.models.matmul.lmdeploy_epilogue import lmdeploy_epilogue
    from zeroulp.simulator.models.matmul.lmdeploy_gemm import lmdeploy_gemm
    from zeroulp.simulator.models.matmul.lmdeploy_gemm_fp8 import lmdeploy_gemm_fp8
    from zeroulp.simulator.models.matmul.mma import mma
    from zeroulp.simulator.models.matmul.mx_gemm import mx_gemm
    from zeroulp.simulator.models.matmul.sglang_gemm_int8 import sglang_gemm_int8
    from zeroulp.simulator.models.matmul.torch_int_mm import torch_int_mm
    from zeroulp.simulator.models.matmul.torch_matmul import torch_matmul
    from zeroulp.simulator.models.matmul.torch_scaled_mm import torch_scaled_mm
    from zeroulp.simulator.models.matmul.triton_dot import triton_dot
    from zeroulp.simulator.models.model import Model
    from zeroulp.simulator.models.quantise.lmdeploy_quantize_fp8 import lmdeploy_quantize_fp8
    from zeroulp.simulator.models.quantise.lmdeploy_quantize_kv import dequantize_kv, lmdeploy_quantize_kv
    from zeroulp.simulator.models.quantise.quantize import quantize
    from zeroulp.simulator.models.registry import register_model
    from zeroulp.simulator.watched import add, chain, fma, mul, round_to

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
    "attention",
    "bank_conflicts",
    "chain",
    "convert",
    "cos",
    "deepgemm_gemm_fp8",
    "dequantize_kv",
    "div_approx",
    "div_full",
    "ex2",
    "ex2_16",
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
    "pack_fp6",
    "pack_nibbles",
    "paged_cache",
    "quantize",
    "rcp",
    "register_model",
    "round_to",
    "rsqrt",
    "sfu",
    "sglang_gemm_int8",
    "simt_attention",
    "sin",
    "sqrt",
    "stmatrix",
    "swizzle",
    "tanh",
    "tanh16",
    "threadblock_swizzle",
    "torch_cudnn_attention",
    "torch_flash_attention",
    "torch_int_mm",
    "torch_matmul",
    "torch_scaled_mm",
    "triton_dot",
    "unpack_fp6",
    "unpack_nibbles",
    "v5_schedule",
    "wgmma_accumulator",
]
