"""The planted faults. Each is an edit to the CUDA source that ships, and the kind of fault that it is."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from zeroulp.conformance.diagnosis.kinds import Kind


@dataclass(frozen=True)
class Fault:
    name: str
    kind: Kind | None
    """None for a control, which has no edit."""
    about: str
    file: str = ""
    edits: Mapping[str, str] = field(default_factory=dict)
    """Each old text, wherever it stands in the file, and the new."""
    hard: str = ""
    """The case of the suites that provokes it, where everyday inputs may not."""
    only: str = ""
    """A part of the name of the everyday cases whose kernels have the edited code, if not all do."""


FAULTS: Mapping[str, tuple[Fault, ...]] = {
    "scaled MMA": (
        Fault(
            "one_v",
            "scale_index",
            "a tile keeps one B scale across a block's edge",
            "scaled_gmma.cuh",
            {"return lead >= SCALE_BLOCK - into_block ? v[block + 1] : v[block];": "return v[block];"},
        ),
        Fault(
            "one_u",
            "scale_index",
            "a thread's two rows share one A scale",
            "scaled_gmma.cuh",
            {"* OP_M + 8 * half]": "* OP_M]"},
        ),
        Fault(
            "v_ignored",
            "scale_misuse",
            "B's scales are ignored",
            "scaled_gmma.cuh",
            {"Columns::of(v, lead, column))": "1.0f)"},
        ),
        Fault(
            "u_power_of_two",
            "scale_power_of_two",
            "A's scales are cut to a power of two",
            "scaled_gmma.cuh",
            {
                "mul_ftz(u[pm][bm][i / 2 % 2],": (
                    "mul_ftz(__int_as_float(__float_as_int(u[pm][bm][i / 2 % 2]) & 0xFF800000),"
                ),
            },
        ),
        Fault(
            "unfused",
            "reduction_order",
            "the multiply and add are not fused (legal)",
            "scaled_gmma.cuh",
            {"to[i] = fma_ftz(": "to[i] = add_ftz(mul_ftz(", "from[i], to[i]);": "from[i]), to[i]);"},
            "gemm_fp8/outliers_f32",
        ),
        Fault(
            "bf16_accumulator",
            "narrow_partials",
            "the running sum is kept in bf16",
            "scaled_gmma.cuh",
            {"from[i], to[i]);": "from[i], to[i]);\nto[i] = __uint_as_float(to_bf16x2(0.0f, to[i]));"},
        ),
        Fault(
            "never_promoted",
            "late_promotion",
            "the sum never leaves the tensor core",
            "scaled_gmma.cuh",
            {
                "      wgmma_fence();\n": (
                    "load_scales(u, v);\n"
                    "UNROLL for (int i = 0; i < OP_N / 2; ++i) product[0][0][0][0][i] = "
                    "accum[0][0][0][0][0][0][i]\n"
                    "/ mul_ftz(u[0][0][0][i / 2 % 2], Columns::of(v, lead, i / 4 * 8));\n"
                    "pin(product[0][0][0][0]);\n"
                    "wgmma_fence();\n"
                ),
                "if (im == 0 && in == 0) load_scales(u, v);": "",
                "k > 0);": "true);",
                "from[i], to[i]);": "from[i], -0.0f);",
            },
        ),
        Fault("b_as_e5m2", "flavour", "B is read as e5m2", "wgmma.cuh", {"e4m3.e4m3": "e4m3.e5m2"}),
        Fault(
            "a_steps_swapped",
            "permutation",
            "A's steps along K are swapped in pairs",
            "scaled_gmma.cuh",
            {"STEP_MA + k * STEP_K": "STEP_MA + (k ^ 1) * STEP_K"},
        ),
    ),
    "FP8 GEMM": (
        Fault(
            "v_transposed",
            "scale_layout",
            "B's scales are read transposed",
            "gemm_fp8.cu",
            {
                "row * problem.v_row": "row",
                "+= problem.v_block": "+= ceil_div(problem.extent.n, SCALE_BLOCK)",
            },
        ),
        Fault(
            "u_lags",
            "stale_scale",
            "A's scales lag one block of K",
            "gemm_fp8.cu",
            {"i * 128, k, 0,": "i * 128, max(k - 1, 0), 0,"},
        ),
        Fault(
            "v_stale_once",
            "stale_scale",
            "one block of K has a stale B scale",
            "gemm_fp8.cu",
            {
                "copy_word(shared_address(stage.v + i), v[i]);": (
                    "copy_word(shared_address(stage.v + i), v[i] - (k == 5) * problem.v_block);"
                ),
            },
        ),
        Fault(
            "k_tail_dropped",
            "k_tail",
            "the last 16 of K are dropped",
            "gemm_fp8.cu",
            {
                "tma_load(a, map_a, k * TILE_K,": (
                    "tma_load(a, map_a, (k + (k == problem.k_blocks - 1)) * TILE_K,"
                ),
            },
        ),
        Fault(
            "last_rows_unwritten",
            "ragged_edge",
            "a warp with under 16 rows stores none",
            "gemm_fp8.cu",
            {"if (row >= tile.row_end ||": "if (row + 16 > tile.row_end ||"},
        ),
        Fault(
            "truncated",
            "rounding",
            "the output is truncated",
            "numerics.cuh",
            {"cvt.rn.bf16x2": "cvt.rz.bf16x2"},
        ),
        Fault(
            "ties_away",
            "rounding",
            "ties are rounded away from zero",
            "numerics.cuh",
            {
                'asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));': (
                    "d = __byte_perm(__float_as_uint(low) + 0x8000, __float_as_uint(high) + 0x8000, 0x7632);"
                ),
            },
            "gemm_fp8/ties_bf16",
        ),
        Fault(
            "through_f16",
            "double_rounding",
            "the output is rounded to f16, then to bf16",
            "numerics.cuh",
            {
                'asm("cvt.rn.bf16x2': (
                    'asm("{ .reg .f16 h; cvt.rn.f16.f32 h, %0; cvt.f32.f16 %0, h; cvt.rn.f16.f32 h, %1; '
                    'cvt.f32.f16 %1, h; }"\n'
                    ': "+f"(low), "+f"(high));\n'
                    'asm("cvt.rn.bf16x2'
                )
            },
        ),
        Fault(
            "store_unswizzled",
            "permutation",
            "the output's swizzle is left out",
            "gemm_fp8.cu",
            {" ^ (BOX_COLUMNS == 64 ? r % 8 : r / 2 % 4)": ""},
        ),
        Fault(
            "registers_swapped",
            "permutation",
            "registers 1 and 2 of each 8 are swapped",
            "gemm_fp8.cu",
            {"(d[0], d[1])": "(d[0], d[2])", "(d[2], d[3])": "(d[1], d[3])"},
        ),
    ),
    "split-K and epilogue": (
        Fault(
            "f16_partials",
            "narrow_partials",
            "the sum over splits passes through f16",
            "epilogue.cuh",
            {
                "if (!last) __stcg(": (
                    "if (!last) for (float& part : v) part = F16::widen(F16::narrow(part));\n"
                    "if (!last) __stcg("
                )
            },
        ),
        Fault(
            "c_per_split",
            "bias_per_slice",
            "every split adds C",
            "epilogue.cuh",
            {
                "if (splits > 1 && !sum_splits(x)) return;": (
                    "for (int run = 0; run < Block::RUNS && split < splits - 1; ++run) {\n"
                    "const int r = row + Block::run_row(run), first = column + Block::run_column();\n"
                    "float c[4];\n"
                    "load_run<Out>(c, param.c + r * param.c_row + first, r < row_end ? n - first : 0);\n"
                    "for (int i = 0; i < 4; ++i) x[run][i] = fma_ftz(c[i], param.beta, x[run][i]);\n"
                    "}\n"
                    "if (splits > 1 && !sum_splits(x)) return;"
                )
            },
        ),
        Fault(
            "lock_not_reset",
            "semaphore",
            "the last split leaves its lock dirty",
            "epilogue.cuh",
            {"else if (threadIdx.x == 0) *semaphore.lock = 0;": ""},
        ),
        Fault(
            "sum_restarts",
            "semaphore",
            "odd tiles lose two splits, as after a dirty lock",
            "epilogue.cuh",
            {"if (split > 0) {": "if (split > 0 && (split != 2 || tile % 2 == 0)) {"},
        ),
        Fault(
            "rearrangement_race",
            "race",
            "no barrier in the rearrangement, and a late warp",
            "block_mma.cuh",
            {
                "    });\n    __syncthreads();": "});",
                "INLINE void rearrange() {": (
                    "INLINE void rearrange() {\nif (threadIdx.x / 32 == 1) __nanosleep(50000);"
                ),
            },
        ),
        Fault(
            "whole_tiles_only",
            "k_tail",
            "K is rounded down to whole tiles",
            "gemm_split_k.cu",
            {"2 * problem.k - start": "2 * problem.k / CFG_DEPTH_BYTES * CFG_DEPTH_BYTES - start"},
        ),
        Fault(
            "last_columns_unwritten",
            "ragged_edge",
            "a run of under 4 columns is not stored",
            "epilogue.cuh",
            {"x, n - first);": "x, n - first & ~3);"},
        ),
        Fault(
            "epilogue_unfused",
            "reduction_order",
            "the epilogue's multiplies and adds are not fused (legal)",
            "epilogue.cuh",
            {
                "fma_ftz(x[i], param.alpha,": "add_ftz(mul_ftz(x[i], param.alpha),",
                "x[i] = fma_ftz(x[i], scale, bias)": "x[i] = add_ftz(mul_ftz(x[i], scale), bias)",
            },
            "split_k/all_stages_f16_to_f32",
        ),
        Fault(
            "saturating",
            "range_ends",
            "f16 saturates instead of overflowing",
            "numerics.cuh",
            {"cvt.rn.f16x2": "cvt.rn.satfinite.f16x2"},
            "epilogue/all_stages_f16",
        ),
        Fault(
            "gate_swapped",
            "permutation",
            "gates and values are exchanged",
            "epilogue.cuh",
            {"(float gate, float value)": "(float value, float gate)"},
            "split_k/all_stages_f16_to_f16",
        ),
    ),
    "int8 GEMM": (
        Fault("b_unsigned", "integer_width", "B is read as unsigned", "mma.cuh", {"s32.s8.s8": "s32.s8.u8"}),
        Fault(
            "sums_wrap",
            "integer_width",
            "the sums wrap at 24 bits",
            "int8_visitors.cuh",
            {"__int2float_rn(sum)": "__int2float_rn(sum << 8 >> 8)"},
            "gemm_int8/visitor_large_sums",
        ),
        Fault(
            "sums_truncated",
            "rounding",
            "sums past 2^24 are truncated",
            "int8_visitors.cuh",
            {"__int2float_rn": "__int2float_rz"},
            "gemm_int8/visitor_large_sums",
        ),
        Fault(
            "first_tiles_scales",
            "stale_scale",
            "every tile takes the first one's column scales",
            "int8_visitors.cuh",
            {"column_scale.at(batch, column)": "column_scale.at(batch, column % TILE_N)"},
        ),
        Fault(
            "next_rows_scale",
            "scale_index",
            "A's scales come from the next row",
            "gemm_int8.cu",
            {
                "min(row + Block::run_row(run), problem.m - 1)": (
                    "min(row + Block::run_row(run) + 1, problem.m - 1)"
                ),
            },
        ),
        Fault(
            "rounded_before_bias",
            "double_rounding",
            "the result is rounded before the bias too",
            "int8_visitors.cuh",
            {
                "add_ftz(mul_ftz(__int2float_rn(sum), mul_ftz(column_scale[i], row_scale)),": (
                    "add_ftz(Out::widen(Out::narrow(mul_ftz(__int2float_rn(sum), "
                    "mul_ftz(column_scale[i], row_scale)))),"
                )
            },
        ),
    ),
    "attention": (
        Fault(
            "last_token_dropped",
            "length_or_head",
            "the last token is masked",
            "decode_attention.cu",
            {"span.end - span.begin ?": "span.end - span.begin - 1 ?"},
        ),
        Fault(
            "wrong_kv_head",
            "length_or_head",
            "KV heads are dealt out in turn",
            "decode_attention.cu",
            {"head / (problem.query_heads / cache.kv_heads)": "head % cache.kv_heads"},
        ),
        Fault(
            "merge_log_base",
            "merge_weights",
            "splits are merged without log2(e)",
            "decode_attention.cu",
            {
                "float weight = rescale_factor(maximum, top, c)": (
                    "float weight = rescale_factor(maximum, top, c / 1.4426950408889634)"
                ),
            },
        ),
        Fault(
            "missed_rescale",
            "merge_weights",
            "a new maximum does not rescale the output",
            "attention_outputs.cuh",
            {"(output[h][i], rescale[h],": "(output[h][i], 1.0f,"},
        ),
        Fault(
            "finite_maximum",
            "finite_infinity",
            "the maximum starts at −50,000",
            "decode_attention.cu",
            {"maximum[h] = MINUS_INFINITY;": "maximum[h] = -5e4f;"},
            "attention/very_negative_f16",
        ),
        Fault(
            "padding_read",
            "padding_leak",
            "unused slots, which hold NaN, are read",
            "kv_loader.cuh",
            {"copy_tokens(of_v, !may_be_ragged)": "copy_tokens(of_v, true)"},
        ),
        Fault(
            "empty_sequence",
            "empty_split",
            "a sequence of length 0 gives 0/0",
            "decode_attention.cu",
            {"first_head * D + i, 0.0f)": "first_head * D + i, mul_ftz(0.0f, rcp(0.0f)))"},
            "attention/f16_f16",
        ),
        Fault(
            "nibbles_swapped",
            "nibble_or_zero",
            "4-bit codes are read high nibble first",
            "kv_cache.cuh",
            {
                "const bool upper =": (
                    "word = word >> 4 & 0x0F0F0F0F | word << 4 & 0xF0F0F0F0;\nconst bool upper ="
                )
            },
            only="u4",
        ),
        Fault(
            "zero_subtracted",
            "nibble_or_zero",
            "zeros are subtracted",
            "kv_loader.cuh",
            {"half_twice(scale_zero, true))": "half_twice(scale_zero, true) ^ 0x80008000)"},
        ),
        Fault(
            "v_with_k_scale",
            "scale_index",
            "V is decoded with K's scale and zero",
            "kv_loader.cuh",
            {" + 4 * of_v": ""},
        ),
        Fault(
            "first_page_only",
            "page_address",
            "every page is read from the first",
            "kv_loader.cuh",
            {"entries[entry]": "entries[0]"},
        ),
        Fault(
            "f16_split_outputs",
            "narrow_partials",
            "each split's output is kept in f16",
            "decode_attention.cu",
            {"[slot * D + d] = x;": "[slot * D + d] = low_of(pair_of(x, x));"},
        ),
    ),
    "quantisers": (
        Fault(
            "dead_lanes",
            "quantiser_range",
            "the last 8 lanes take no part in the range",
            "quantize_fp8.cu",
            {"++i) top = fmaxf": "++i) if (lane < 24) top = fmaxf"},
            "quantize_fp8/rows_bf16",
        ),
        Fault(
            "zero_range",
            "quantiser_range",
            "a block of zeros is not guarded against",
            "quantize_fp8.cu",
            {"top = 1e-8f": "top = 0.0f"},
            "quantize_fp8/rows_f16",
        ),
        Fault(
            "fnuz_range",
            "flavour",
            "blocks are scaled to 240, as for e4m3fnuz",
            "quantize_fp8.cu",
            {"__uint_as_float(0x3B124925)": "rcp(240.0f)", "448.0f": "240.0f"},
            "quantize_fp8/rows_f16",
        ),
    ),
}
"""By kernel."""
