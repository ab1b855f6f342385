"""Calls of other people's Triton kernels, at small shapes. Each takes an `Inputs`."""

from importlib import import_module

import torch
from torch.nn import functional as F

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
CASES = {}
CALLS = {}
"""For each case its function, and what draws its arguments."""
SUMMED_BY_ATOMICS = {
    "inductor.index_add.triton_poi_fused_1": ("out_ptr0",),
    "liger_kernel.ops.attn_res._attn_res_bwd_kernel": ("dW_query_ptr", "dW_norm_ptr"),
    "liger_kernel.ops.group_norm._group_norm_backward_kernel": ("DW_ptr", "DB_ptr"),
    "liger_kernel.ops.mhc._mhc_post_res_bwd_kernel": ("grad_hpost_ptr", "grad_hres_ptr"),
    "liger_kernel.ops.mhc._mhc_pre_bwd_kernel": ("grad_h_ptr",),
    "liger_kernel.ops.modulated_rms_norm._modulated_rms_norm_backward_kernel": ("dScale_ptr", "dShift_ptr"),
}
"""The only arguments that may differ: their bits depend on the order of blocks, on a GPU too."""


class Inputs:
    """Seeded tensors on the GPU. Special ones have zeros of both signs and subnormals throughout, and
    NaN, infinities and the largest numbers in their last eighth, so that they leave other outputs finite.
    """

    def __init__(self, are_special, seed=0):
        self._are_special, self._generator = are_special, torch.Generator().manual_seed(seed)

    def _random(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def ordinary(self, *shape, dtype=BF16, then=lambda x: x):
        return then(self._random(*shape)).to(dtype).cuda().requires_grad_()

    def __call__(self, *shape, dtype=BF16, then=lambda x: x):
        x = then(self._random(*shape)).to(dtype)
        if self._are_special:
            limits, flat = torch.finfo(dtype), x.view(-1)
            small = [0.0, -0.0, limits.tiny / 4, -limits.tiny / 2, limits.tiny]
            large = [torch.nan, torch.inf, -torch.inf, limits.max, limits.min]
            for values, part in ((small * 8, flat), (large, flat[-max(len(flat) // 8, 1) :])):
                places = torch.randint(len(part), (len(values),), generator=self._generator)
                for place, value in zip(places.tolist(), values, strict=True):
                    part[place] = value
        return x.cuda().requires_grad_()

    def integers(self, low, high, *shape, dtype=torch.int64):
        return torch.randint(low, high, shape, generator=self._generator, dtype=dtype).cuda()

    def backward(self, result):
        outputs = result if isinstance(result, tuple | list) else [result]
        if outputs := [y for y in outputs if isinstance(y, torch.Tensor) and y.requires_grad]:
            gradients = [self._random(*y.shape).to(y.dtype).cuda() for y in outputs]
            torch.autograd.backward(outputs, gradients)


def add(module, function, arguments, label="", **options):
    def call(*given):
        return getattr(import_module(module), function)(*given, **options)

    name = f"{module.partition('.')[0]}.{function.removeprefix('liger_')}{label and f'[{label}]'}"
    assert name not in CASES
    CASES[name], CALLS[name] = lambda x: x.backward(call(*arguments(x))), (call, arguments)


def liger(function, arguments, label="", **options):
    add("liger_kernel.transformers.functional", f"liger_{function}", arguments, label, **options)


def log_softmax(x):
    return x.log_softmax(-1)


def softmax(x):
    return x.softmax(-1)


def unit(x):
    return F.normalize(x, dim=-1)


def heads_first(x, heads):
    return x(2, 9, heads, 64).transpose(1, 2)


liger("rms_norm", lambda x: (x(24, 1000), x.ordinary(1000), 1e-6))
liger(
    "rms_norm",
    lambda x: (x(24, 768, dtype=F32), x.ordinary(768, dtype=F32), 1e-6),
    "f32",
    offset=1.0,
    casting_mode="gemma",
)
liger(
    "layer_norm",
    lambda x: (x(24, 768, dtype=F32), x.ordinary(768, dtype=F32), x.ordinary(768, dtype=F32), 1e-5),
)
liger(
    "layer_norm",
    lambda x: (x(24, 1000, dtype=F16), x.ordinary(1000, dtype=F16), x.ordinary(1000, dtype=F16), 1e-5),
    "f16",
)
liger("fused_add_rms_norm", lambda x: (x(24, 512), x(24, 512), x.ordinary(512), 1e-6))
liger(
    "modulated_rms_norm", lambda x: (x(2, 12, 512), x.ordinary(512), x.ordinary(2, 512), x.ordinary(2, 512))
)
liger("poly_norm", lambda x: (x(24, 500, dtype=F32), x.ordinary(3, dtype=F32), x.ordinary(dtype=F32)))
liger(
    "group_norm",
    lambda x: (x(4, 8, 100, dtype=F32), x.ordinary(8, dtype=F32), x.ordinary(8, dtype=F32), 8, 2, 1e-5),
)
liger("dyt", lambda x: (x(24, 512, dtype=F32), *(x.ordinary(n, dtype=F32) for n in (1, 512, 512))))
liger("swiglu", lambda x: (x(2, 12, 1000), x(2, 12, 1000)))
liger("geglu", lambda x: (x(2, 12, 1000, dtype=F32), x(2, 12, 1000, dtype=F32)))
liger("relu_squared", lambda x: (x(24, 1000, dtype=F16),))
liger("softmax", lambda x: (x(24, 1000, dtype=F32),))
liger("sparsemax", lambda x: (x(24, 300, dtype=F32),))
liger(
    "rope",
    lambda x: (
        heads_first(x, 4),
        heads_first(x, 2),
        x.ordinary(1, 9, 64).detach(),
        x.ordinary(1, 9, 64).detach(),
    ),
)
liger(
    "qwen2vl_mrope",
    lambda x: (
        heads_first(x, 4),
        heads_first(x, 2),
        *(x.ordinary(3, 2, 9, 64).detach() for _ in "cs"),
        [8, 12, 12],
    ),
)
liger(
    "cross_entropy",
    lambda x: (x(24, 3000, dtype=F32), x.integers(0, 3000, 24)),
    label_smoothing=0.1,
    softcap=30.0,
)
liger("fused_linear_cross_entropy", lambda x: (x(24, 64), x.ordinary(1000, 64), x.integers(0, 1000, 24)))
liger(
    "kl_div",
    lambda x: (x(24, 1000, dtype=F32, then=log_softmax), x(24, 1000, dtype=F32, then=softmax).detach()),
)
liger(
    "jsd",
    lambda x: (x(24, 1000, dtype=F32, then=log_softmax), x(24, 1000, dtype=F32, then=log_softmax).detach()),
)
liger("tvd", lambda x: (x(24, 1000, dtype=F32, then=softmax), x(24, 1000, dtype=F32, then=softmax).detach()))
liger(
    "multi_token_attention",
    lambda x: (x(2, 2, 40, 40, dtype=F32), x.ordinary(2, 2, 3, 3, dtype=F32)),
    padding=1,
)
liger("fused_neighborhood_attention", lambda x: [x(2, 2, 64, 32, dtype=F32) for _ in "qkv"])
liger("attn_res", lambda x: (x(4, 2, 8, 256), x.ordinary(256), x.ordinary(256)))
liger("mhc_pre", lambda x: (x(2, 8, 4, 128), x.ordinary(2, 8, 4, dtype=F32)))
liger(
    "mhc_post_res",
    lambda x: (
        x(2, 8, 4, 128),
        x(2, 8, 128),
        x.ordinary(2, 8, 4, dtype=F32),
        x.ordinary(2, 8, 4, 4, dtype=F32),
    ),
)

TOKENS = 2, 80, 2
"""Sequences, tokens and heads."""


def qkv(x, dtype=BF16):
    return x(*TOKENS, 64, dtype=dtype), x(*TOKENS, 64, dtype=dtype, then=unit), x(*TOKENS, 64, dtype=dtype)


def gate(x, *width):
    return x.ordinary(*TOKENS, *width, dtype=F32, then=F.logsigmoid)


def beta(x):
    return x.ordinary(*TOKENS, then=torch.sigmoid)


add("fla.ops", "chunk_gla", lambda x: (*qkv(x), gate(x, 64)), output_final_state=True)
add("fla.ops", "chunk_simple_gla", lambda x: qkv(x, F16))
add("fla.ops", "chunk_delta_rule", lambda x: (*qkv(x), beta(x)), use_qk_l2norm_in_kernel=True)
add("fla.ops", "chunk_gated_delta_rule", lambda x: (*qkv(x), gate(x), beta(x)))
add("fla.ops", "chunk_kda", lambda x: (*qkv(x), gate(x, 64), beta(x)))
add("fla.ops", "fused_chunk_retention", qkv)
add("fla.ops", "fused_recurrent_gla", lambda x: (*qkv(x, F32), gate(x, 64)))
add("fla.ops", "fused_recurrent_delta_rule", lambda x: (*qkv(x), beta(x)))
add(
    "fla.ops",
    "fused_recurrent_hgrn",
    lambda x: (x(2, 40, 100, dtype=F32), x.ordinary(2, 40, 100, dtype=F32, then=F.logsigmoid)),
)
add("fla.ops", "parallel_attn", qkv)
add("fla.ops", "parallel_simple_gla", lambda x: (*qkv(x), gate(x)))
add("fla.ops.utils", "mean_pooling", lambda x: (x(*TOKENS, 64), 32))
add("fla.ops.utils", "logsumexp_fwd", lambda x: (x(24, 1000, dtype=F32).detach(),))
add("fla.ops.utils", "chunk_global_cumsum", lambda x: (x(*TOKENS, 64, dtype=F32).detach(),))
add("fla.modules.activations", "swiglu", lambda x: (x(24, 1000, dtype=F32), x(24, 1000, dtype=F32)))
add("fla.modules.activations", "logsigmoid", lambda x: (x(24, 1000, dtype=F32),))
add("fla.modules.activations", "sigmoid", lambda x: (x(24, 1000, dtype=F16),))
add("fla.modules.norm.layernorm", "layer_norm", lambda x: (x(24, 768), x.ordinary(768), x.ordinary(768)))
add(
    "fla.modules.norm.fused_norm_gate",
    "rms_norm_gated",
    lambda x: (x(24, 256), x(24, 256), x.ordinary(256), None),
)
add(
    "fla.modules.rotary",
    "rotary_embedding",
    lambda x: (x(*TOKENS, 64), *(x.ordinary(80, 32).detach() for _ in "cs")),
)
add("fla.modules.token_shift", "token_shift", lambda x: (x(2, 40, 128),))
add(
    "fla.modules.causal_conv1d",
    "causal_conv1d",
    lambda x: (x(2, 80, 128), x.ordinary(128, 4), x.ordinary(128)),
    activation="silu",
)
add("fla.modules.fused_cross_entropy", "cross_entropy_loss", lambda x: (x(24, 3000), x.integers(0, 3000, 24)))


def matrix(x):
    return (x(256, 256).detach(),)


def experts(x):
    return (x(2, 128, 256).detach().transpose(1, 2),)


def block_scaled(x):
    a, b = (x(256, 256, dtype=F32).detach().to(torch.float8_e4m3fn) for _ in "ab")
    return a, b.T, x(2, 256, dtype=F32).detach().T, x.ordinary(2, 2, dtype=F32).detach().T


def scaled_integers(x):
    a, b = (x.integers(-128, 128, 128, 256, dtype=torch.int8) for _ in "ab")
    return a, b.T, x(128, 1, dtype=F32).detach(), x(1, 128, dtype=F32).detach()


def groups(x):
    return x(256, 128).detach(), torch.tensor([64, 256], dtype=torch.int32, device="cuda")


BLOCKWISE, MOE = "torchao.prototype.blockwise_fp8_training.kernels", "torchao.prototype.moe_training.kernels"
for kind in (
    "act_quant_lhs",
    "act_quant_rhs",
    "act_quant_transposed_lhs",
    "weight_quant_rhs",
    "weight_quant_transposed_rhs",
):
    add(BLOCKWISE, f"triton_fp8_blockwise_{kind}", matrix)
add(BLOCKWISE, "triton_fp8_gemm_1x128_128x128", block_scaled)
add("torchao.kernel.blockwise_quantization", "fp8_blockwise_act_quant", matrix)
add("torchao.kernel.blockwise_quantization", "fp8_blockwise_weight_quant", matrix)
add("torchao.prototype.quantized_training.int8_mm", "scaled_int8_mm_cuda", scaled_integers)
add(
    "torchao.prototype.mx_formats.kernels",
    "triton_mx_block_rearrange",
    lambda x: (x.integers(0, 255, 200, 10, dtype=torch.uint8),),
)
add(f"{MOE}.float8_rowwise", "triton_fp8_rowwise_3d_transpose_rhs", experts, round_scales_to_power_of_2=True)
add(f"{MOE}.float8_rowwise", "triton_fp8_rowwise_2d_scale_and_cast", matrix)
add(f"{MOE}.jagged_float8_scales", "triton_fp8_per_group_colwise_scales", groups)
add(
    "torchao.prototype.attention.quantization.triton_hadamard_utils",
    "inverse_hadamard_transform",
    lambda x: (x(1, 2, 16, 64).detach(),),
)
add(
    "torchao.prototype.attention.quantization.triton_qkv_quantization",
    "triton_fp8_sdpa_quantize",
    lambda x: [x(1, 2, 64, 64).detach() for _ in "qkv"],
)


def inductor(name, function, arguments):
    CALLS[f"inductor.{name}"] = function, arguments
    CASES[f"inductor.{name}"] = lambda x: import_module("corpus_inductor").run_compiled(
        name, function, arguments(x)
    )


def adam(p, g, m, v):
    m, v = torch.lerp(m, g, 0.1), 0.999 * v + 0.001 * g * g
    return (p * 0.99 - 1e-3 * (m / 0.1) / ((v / 0.001).sqrt() + 1e-8)).detach()


def functions(x):
    return (
        torch.sin(x) * torch.cos(3 * x) + torch.log1p(x * x) - torch.expm1(x) + torch.atan(x) + x.abs() ** 1.7
    )


def rows(x, count=1, dtype=F32):
    return [x(24, 1000, dtype=dtype) for _ in range(count)]


inductor(
    "layer_norm",
    lambda x, w, b: F.layer_norm(x, (1000,), w, b),
    lambda x: (*rows(x), *(x.ordinary(1000, dtype=F32) for _ in "wb")),
)
inductor(
    "welford",
    lambda x: (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True),
    lambda x: [x(16, 5000, dtype=F32)],
)
inductor("gelu", lambda x, y: F.gelu(x) * F.gelu(y, approximate="tanh"), lambda x: rows(x, 2))
inductor("mish", lambda x, y: F.mish(x) * F.silu(y), lambda x: rows(x, 2, BF16))
inductor("log_softmax", log_softmax, lambda x: [x(16, 5000, dtype=F32)])
inductor("cross_entropy", F.cross_entropy, lambda x: (*rows(x), x.integers(0, 1000, 24)))
inductor("index_add", lambda x, y, i: x.index_add(0, i, y), lambda x: (*rows(x, 2), x.integers(0, 6, 24)))
inductor("cumsum", lambda x: x.cumsum(1), rows)
inductor("sort", lambda x: x.detach().sort(stable=True).values, lambda x: [x(24, 100, dtype=F32)])
inductor("argmax", lambda x: x.argmax(1), rows)
inductor("adam", adam, lambda x: (*rows(x, 3), x(24, 1000, dtype=F32, then=torch.abs)))
inductor("functions", functions, rows)
inductor("functions[f64]", functions, lambda x: rows(x, 1, torch.float64))
inductor("max_pool", lambda x: F.max_pool2d(x, 3, 2, 1), lambda x: [x(2, 4, 17, 17, dtype=F16)])
inductor("avg_pool", lambda x: F.avg_pool2d(x, 3, 2, 1), lambda x: [x(2, 4, 17, 17, dtype=F32)])
