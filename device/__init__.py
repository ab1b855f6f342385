"""Real CUDA kernels, compiled with NVRTC and launched through CuPy. Importing this needs no GPU."""

from zeroulp.device.errors import DeviceUnavailable, LaunchError
from zeroulp.device.fp8_launcher import GemmFp8Config, gemm_fp8

__all__ = ["DeviceUnavailable", "GemmFp8Config", "LaunchError", "gemm_fp8"]
