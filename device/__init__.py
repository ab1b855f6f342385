"""Real CUDA kernels, compiled with NVRTC and launched through CuPy. Importing this needs no GPU."""

from zeroulp.device.attention_launcher import PagedCache, append_kv, decode_attention
from zeroulp.device.errors import DeviceUnavailable, LaunchError
from zeroulp.device.fp8_launcher import GemmFp8Config, gemm_fp8
from zeroulp.device.int8_launcher import gemm_int8
from zeroulp.device.quantize_launcher import quantize_fp8
from zeroulp.device.split_k_launcher import epilogue, gemm_split_k
from zeroulp.device.tiling import Tiling
from zeroulp.device.workspace import SplitKWorkspace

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
]
