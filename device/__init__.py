"""Real CUDA kernels, compiled with NVRTC and launched through CuPy. Importing this needs no GPU."""

from zeroulp.device.errors import DeviceUnavailable, LaunchError
from zeroulp.device.kernels.attention import PagedCache, append_kv, decode_attention
from zeroulp.device.kernels.gemm_fp8 import GemmFp8Config, gemm_fp8
from zeroulp.device.kernels.gemm_int8 import gemm_int8
from zeroulp.device.kernels.quantize import quantize_fp8
from zeroulp.device.kernels.quantize_mx import quantize_mx
from zeroulp.device.kernels.split_k import epilogue, gemm_split_k
from zeroulp.device.kernels.tiling import Tiling
from zeroulp.device.kernels.workspace import SplitKWorkspace

__all__ = [
    "DeviceUnavailable",
    "GemmFp8Config",
    "LaunchError",
    "PagedCache",
    "SplitKWorkspace",
    "Tiling",
    "append_kv",
    "decode_attention",
    "epilogue",
    "gemm_fp8",
    "gemm_int8",
    "gemm_split_k",
    "quantize_fp8",
    "quantize_mx",
]
