"""The oracle: formats, instructions, layouts and a model for each kernel, as functions on NumPy arrays."""

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float32 import add, fma, mul
from zeroulp.simulator.formats import FORMATS, Format, pack_nibbles, round_to, unpack_nibbles
from zeroulp.simulator.instructions import chain
from zeroulp.simulator.layouts import Descriptor, Layout, swizzle, wgmma_accumulator
from zeroulp.simulator.models.convert import convert
from zeroulp.simulator.models.gemm import gemm
from zeroulp.simulator.models.lmdeploy_gemm_fp8 import lmdeploy_gemm_fp8
from zeroulp.simulator.models.torch_scaled_mm import torch_scaled_mm
from zeroulp.simulator.scaled_gmma import ScaledGmma
from zeroulp.simulator.scheduler import v5_schedule

__all__ = [
    "FORMATS",
    "Descriptor",
    "Format",
    "InputError",
    "Layout",
    "ScaledGmma",
    "add",
    "chain",
    "convert",
    "fma",
    "gemm",
    "lmdeploy_gemm_fp8",
    "mul",
    "pack_nibbles",
    "round_to",
    "swizzle",
    "torch_scaled_mm",
    "unpack_nibbles",
    "v5_schedule",
    "wgmma_accumulator",
]
