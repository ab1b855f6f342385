"""The quantisers of serving and training libraries. docs/quantisers.md has the evidence for each."""

from dataclasses import replace

from zeroulp.simulator.models.quantise.steps import Quantiser

TENSOR, TOKEN, SQUARE = (0, 0), (1, 0), (128, 128)

_VLLM_LEAST_SCALE = 1 / (448 * 512)
_VLLM_TORCH = Quantiser(scale_floor=_VLLM_LEAST_SCALE, apply="reciprocal", nan="spread")
# Compilers make a product of an approximate division by a constant.
_TRITON = Quantiser(floor=1e-10, scale_rule="multiply", division="full")
_FAST_MATH = Quantiser(scale_rule="multiply", division="approx")
_DEEPGEMM = Quantiser(floor=1e-4, apply="reciprocal", nan="spread")
_ENGINE = Quantiser(scale_rule="invert", apply="factor", guard="unit_scale")
_TORCHAO = Quantiser(narrow_scale=True, nan="x86")
_TORCHAO_TRAINING = Quantiser(floor=1e-12, scale_rule="factor", apply="factor", nan="x86")
_MX = Quantiser((1, 32), scale_dtype="e8m0", guard="normal_scale", nan="x86")
_MX_UP = Quantiser((1, 32), scale_dtype="e8m0", apply="reciprocal", guard="unit_factor")
_NVFP4 = Quantiser((1, 16), "e2m1", "e4m3", apply="reciprocal")
_NVFP4_TIMES = replace(_NVFP4, scale_rule="multiply", tensor_rule="multiplies_scale")

RECIPES = {
    "vllm.static": Quantiser(TENSOR, scale_rule="given", apply="reciprocal", nan="high"),
    "vllm.tensor": Quantiser(TENSOR, apply="reciprocal", nan="high"),
    "vllm.token": Quantiser(TOKEN, scale_floor=_VLLM_LEAST_SCALE, nan="high"),
    "vllm.group": Quantiser(floor=1e-10, nan="low"),
    "vllm.group_ue8m0": Quantiser(floor=1e-10, scale_floor=1e-10, power_of_two="log2", nan="low"),
    "vllm.triton_group": _TRITON,
    "vllm.torch_tensor": replace(_VLLM_TORCH, block=TENSOR),
    "vllm.torch_token": replace(_VLLM_TORCH, block=TOKEN),
    "vllm.torch_group": replace(_VLLM_TORCH, apply="divide"),
    "vllm.torch_nvfp4": replace(_NVFP4_TIMES, nan="spread"),
    "sglang.tensor": Quantiser(TENSOR, apply="reciprocal"),
    "sglang.token": replace(_FAST_MATH, block=TOKEN, apply="reciprocal", guard="zero_factor"),
    "sglang.group": replace(_FAST_MATH, floor=1e-10, apply="factor"),
    "sglang.group_ue8m0": replace(_FAST_MATH, floor=1e-10, power_of_two="up", apply="reciprocal"),
    "sglang.triton_group": replace(_TRITON, apply="reciprocal"),
    "deepgemm.group": _DEEPGEMM,
    "deepgemm.block": replace(_DEEPGEMM, block=SQUARE),
    "deepgemm.group_ue8m0": replace(_DEEPGEMM, power_of_two="up"),
    "deepgemm.block_ue8m0": replace(_DEEPGEMM, block=SQUARE, power_of_two="up"),
    "transformer_engine.tensor": replace(_ENGINE, block=TENSOR),
    "transformer_engine.group": replace(_ENGINE, power_of_two="up"),
    "transformer_engine.group_f32": _ENGINE,
    "transformer_engine.block": replace(_ENGINE, block=SQUARE, power_of_two="up"),
    "transformer_engine.mxfp8": replace(_MX_UP, scale_rule="multiply", power_of_two="up"),
    "transformer_engine.nvfp4": replace(_NVFP4_TIMES, tensor_rule="multiplies_top", guard="finite_factor"),
    "flashinfer.nvfp4": replace(_NVFP4_TIMES, division="approx", guard="zero_factor"),
    "modelopt.nvfp4": replace(
        _NVFP4, apply="divide", tensor_rule="divides_top", guard="unit_scale", nan="spread"
    ),
    "torchao.tensor": replace(_TORCHAO, block=TENSOR),
    "torchao.token": replace(_TORCHAO, block=TOKEN),
    "torchao.group": _TORCHAO,
    "torchao.training_tensor": replace(_TORCHAO_TRAINING, block=TENSOR),
    "torchao.training_token": replace(_TORCHAO_TRAINING, block=TOKEN),
    "torchao.mx_floor": replace(_MX, scale_rule="mx_floor"),
    "torchao.mx_ceil": replace(_MX, scale_rule="mx_ceil"),
    "torchao.mx_even": replace(_MX, scale_rule="mx_even"),
    "torchao.mx_rceil": replace(_MX_UP, power_of_two="log2", nan="x86"),
    "torchao.nvfp4": replace(_NVFP4, scale_floor=2.0**-6, nan="x86"),
}
