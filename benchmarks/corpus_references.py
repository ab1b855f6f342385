"""A reference for each case of the corpus that has one. Inductor's is the function that it compiled.

It is the package's own where the package ships one, and otherwise the PyTorch that the kernel replaces.
"""

from functools import partial
from importlib import import_module

import torch
from torch.nn import functional as F


def own(path, **options):
    module, _, function = path.rpartition(".")
    return lambda *given, **more: getattr(import_module(module), function)(*given, **options, **more)


def heads_first(reference):
    """For one that takes its heads before its tokens."""

    def transposed(*given):
        result = reference(*(x.transpose(1, 2) for x in given))
        return (result[0] if isinstance(result, tuple) else result).transpose(1, 2)

    return transposed


def first(reference):
    return lambda *given: reference(*given)[0]


rms_norm = own("liger_kernel.testing._op_helpers.pytorch_reference_rms_norm")
layer_norm = own("liger_kernel.testing._op_helpers.pytorch_reference_layer_norm")


def rotated(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]


def rope(q, k, cos, sin):
    """A model's tables hold each angle twice, and the kernel reads only their first halves."""
    cos, sin = (x.chunk(2, -1)[0].repeat(1, 1, 2) for x in (cos, sin))
    return rotated(q, cos, sin), rotated(k, cos, sin)


def mrope(q, k, cos, sin, sections):
    parts = (x.split(sections * 2, -1) for x in (cos, sin))
    return rope(q, k, *(torch.cat([x[i % 3] for i, x in enumerate(part)], -1) for part in parts))


def poly_norm(x, w, b):
    return sum(w[i] * F.rms_norm(x ** (3 - i), x.shape[-1:], eps=1e-6) for i in range(3)) + b


def sparsemax(x):
    ranked, counts = x.sort(descending=True).values, torch.arange(1, x.shape[-1] + 1)
    kept = 1 + counts * ranked > ranked.cumsum(-1)
    return (x - ((ranked * kept).sum(-1, keepdim=True) - 1) / kept.sum(-1, keepdim=True)).relu()


def jsd(log_q, log_p):
    log_mean = ((log_p.exp() + log_q.exp()) / 2).log()
    return sum(F.kl_div(log_mean, x, reduction="batchmean", log_target=True) for x in (log_p, log_q)) / 2


def multi_token_attention(scores, weight):
    later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    weights = F.pad(scores.masked_fill(later, -1e9).softmax(-1), (1, 1, 2, 0))  # no query sees a later one
    return F.conv2d(weights, weight).masked_fill(later, 0)


def neighborhood_attention(q, k, v):
    places = torch.arange(q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, (places[:, None] - places).abs() <= 3)


def attention_residuals(v, query, w):
    return ((F.rms_norm(v, w.shape, w, 1e-6) @ query).softmax(0)[..., None] * v).sum(0)


def delta_rule_of_unit_vectors(q, k, v, beta):
    q, k = (x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    return delta_rule(q, k, v, beta)


def causal_conv1d(x, w, b):
    return F.silu(F.conv1d(F.pad(x.mT, (w.shape[1] - 1, 0)), w[:, None], b, groups=len(w))).mT


def block_scaled(a, b, a_scales, b_scales):
    b_scales = b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (a * a_scales.repeat_interleave(128, 1)) @ (b * b_scales)


def experts_in_fp8(x):
    """The package's own asserts that its scales are float32."""
    scales = (448 / x.abs().amax(-1, keepdim=True)).log2().floor().exp2()
    return (x * scales).mT, scales.squeeze(-1)


def of_transpose(reference):
    return lambda x: reference(x.T.contiguous())


gla = own("fla.ops.gla.naive.naive_recurrent_gla")
simple_gla = first(own("fla.ops.simple_gla.naive.naive_recurrent_simple_gla"))
delta_rule = heads_first(own("fla.ops.delta_rule.naive.delta_rule_recurrence"))
gated_delta_rule = own("fla.ops.gated_delta_rule.naive.naive_recurrent_gated_delta_rule")
BLOCKWISE = "torchao.prototype.blockwise_fp8_training.kernels.torch_blockwise_scale"
MOE = "torchao.prototype.moe_training.utils"
rows_in_fp8, tiles_in_fp8 = own(f"{BLOCKWISE}_act_quant_lhs"), own(f"{BLOCKWISE}_weight_quant")

LIGER = {
    "rms_norm": rms_norm,
    "rms_norm[f32]": partial(rms_norm, offset=1.0, casting_mode="gemma"),
    "layer_norm": layer_norm,
    "layer_norm[f16]": layer_norm,
    "fused_add_rms_norm": lambda x, residual, w, eps: (rms_norm(x + residual, w, eps), x + residual),
    "modulated_rms_norm": lambda x, w, a, b: rms_norm(x, w, 1e-6) * (1 + a[:, None]) + b[:, None],
    "poly_norm": poly_norm,
    "group_norm": lambda x, w, b, channels, groups, eps: F.group_norm(x, groups, w, b, eps),
    "dyt": lambda x, alpha, gamma, beta: gamma * torch.tanh(alpha * x) + beta,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "relu_squared": lambda x: x.relu().square(),
    "softmax": lambda x: x.softmax(-1),
    "sparsemax": sparsemax,
    "rope": rope,
    "qwen2vl_mrope": mrope,
    "cross_entropy": lambda x, target: F.cross_entropy(30 * torch.tanh(x / 30), target, label_smoothing=0.1),
    "fused_linear_cross_entropy": lambda x, w, target: F.cross_entropy(x @ w.T, target),
    "kl_div": lambda x, target: F.kl_div(x, target, reduction="none").mean(),
    "jsd": jsd,
    "tvd": lambda p, q: (p - q).abs().mean() / 2,
    "multi_token_attention": multi_token_attention,
    "fused_neighborhood_attention": neighborhood_attention,
    "attn_res": attention_residuals,
    "mhc_pre": lambda x, h: (h[..., None] * x).sum(-2),
    "mhc_post_res": lambda x, out, post, mix: mix @ x + post[..., None] * out[..., None, :],
}
FLA = {
    "chunk_gla": partial(gla, output_final_state=True),
    "chunk_simple_gla": lambda q, k, v: simple_gla(q, k, v, torch.zeros(q.shape[:3])),
    "chunk_delta_rule": delta_rule_of_unit_vectors,
    "chunk_gated_delta_rule": lambda q, k, v, g, beta: gated_delta_rule(q, k, v, beta, g),
    "chunk_kda": own("fla.ops.kda.naive.naive_recurrent_kda"),
    "fused_chunk_retention": heads_first(own("fla.ops.retention.naive.naive_retention")),
    "fused_recurrent_gla": gla,
    "fused_recurrent_delta_rule": delta_rule,
    "fused_recurrent_hgrn": own("fla.ops.hgrn.naive.naive_recurrent_hgrn"),
    "parallel_attn": first(own("fla.ops.attn.naive.naive_parallel_attn")),
    "parallel_simple_gla": simple_gla,
    "mean_pooling": lambda x, size: torch.stack([part.mean(1) for part in x.split(size, 1)], 1),
    "logsumexp_fwd": lambda x: x.logsumexp(-1),
    "chunk_global_cumsum": lambda x: x.cumsum(1),
    "swiglu": LIGER["swiglu"],
    "logsigmoid": F.logsigmoid,
    "sigmoid": torch.sigmoid,
    "layer_norm": own("fla.modules.norm.layernorm.layer_norm_ref"),
    "rms_norm_gated": lambda x, z, w, b: own("fla.modules.norm.layernorm_gated.rms_norm_ref")(x, w, b, z),
    "rotary_embedding": own("fla.modules.rotary.ops.rotary_embedding_ref"),
    "token_shift": own("fla.modules.token_shift.naive.naive_token_shift"),
    "causal_conv1d": causal_conv1d,
    "cross_entropy_loss": lambda x, target: (
        F.cross_entropy(x, target, reduction="none"),
        torch.zeros(len(x)),
    ),
}
TORCHAO = {
    "triton_fp8_blockwise_act_quant_lhs": rows_in_fp8,
    "triton_fp8_blockwise_act_quant_rhs": own(f"{BLOCKWISE}_act_quant_rhs"),
    "triton_fp8_blockwise_act_quant_transposed_lhs": of_transpose(rows_in_fp8),
    "triton_fp8_blockwise_weight_quant_rhs": tiles_in_fp8,
    "triton_fp8_blockwise_weight_quant_transposed_rhs": of_transpose(tiles_in_fp8),
    "triton_fp8_gemm_1x128_128x128": block_scaled,
    "fp8_blockwise_act_quant": rows_in_fp8,
    "fp8_blockwise_weight_quant": tiles_in_fp8,
    "scaled_int8_mm_cuda": lambda a, b, rows, columns: (a.double() @ b.double()) * rows * columns,
    "triton_mx_block_rearrange": lambda x: own("torchao.prototype.mx_formats.utils.to_blocked")(x).view(
        256, 12
    ),
    "triton_fp8_rowwise_3d_transpose_rhs": experts_in_fp8,
    "triton_fp8_per_group_colwise_scales": own(f"{MOE}.torch_to_float8_per_group_colwise"),
}
REFERENCES = {
    f"{package}.{name}": reference
    for package, table in (("liger_kernel", LIGER), ("fla", FLA), ("torchao", TORCHAO))
    for name, reference in table.items()
}
