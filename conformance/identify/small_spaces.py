"""The models with few recipes. Each recipe runs through the model itself."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from zeroulp.conformance.dumps.capture_files import Capture
from zeroulp.conformance.families.matmul.search.cores import Cores, cores_for, describe
from zeroulp.conformance.identify.space import (
    Family,
    Params,
    Spelling,
    checked_with,
    choices,
    grid,
    mismatches,
    respelled,
)
from zeroulp.simulator.architectures import TensorCore, tensor_core
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.layouts.attention import TILE_TOKENS
from zeroulp.simulator.models.attention.lmdeploy_decode_attention import MAX_SPLITS
from zeroulp.simulator.models.attention.torch_flash_attention import block_keys, check_tensors, choose_splits
from zeroulp.simulator.models.matmul.block_scales import scaled_core, scaled_operands
from zeroulp.simulator.models.matrices import ceil_div
from zeroulp.simulator.models.parameters import parameters_of
from zeroulp.simulator.models.registry import MODELS, Model, Problem
from zeroulp.simulator.oracles import Oracle

DECODE, FLASH = "lmdeploy.decode_attention", "torch.flash_attention"
_SEARCHED = {
    DECODE: ("splits", "fused_sum"),
    FLASH: ("splits", "causal", "is_causal"),
    "sglang.gemm_int8": ("variant",),
    "sfu": ("op",),
    "convert": ("saturate",),
    "lmdeploy.epilogue": ("gated_silu",),
    "lmdeploy.quantize_kv": ("kv_format",),
    "lmdeploy.quantize_fp8": ("block",),
    "triton.dot": ("block_m",),
}


def searched_in(model: Model) -> tuple[str, ...]:
    """Besides the parameters that choose a tensor core. Of a user's model, all that have few values."""
    if model.name in MODELS:
        return _SEARCHED.get(model.name, ())
    rules = parameters_of(model.function).values()
    return tuple(
        x.name for x in rules if (x.choices or x.kind is bool) and x.name not in ("out_dtype", "partials")
    )


def small_family(capture: Capture, pins: Params, oracle: Oracle) -> Family:
    model, inputs = capture.problem.model.name, capture.problem.inputs
    axes = {name: _values(capture, name) for name in searched_in(capture.problem.model)}
    cores = _cores(capture.problem, pins)
    spellings: dict[Hashable, list[Spelling]] = {
        (model, core, *params.values()): [(model, {**names, **params}) for names in cores.get(core, [{}])]
        for core, params in product(cores or [None], grid(axes, pins))
        if model != FLASH or not (params["causal"] and params["is_causal"])
    }
    capture = checked_with(capture, (names[0][1] for names in spellings.values()), oracle)
    searched = [describe(cores)] * bool(cores) + [name for name in axes if name not in pins]
    family = Family(
        capture, list(spellings), spellings.__getitem__, f"{model}: {'; '.join(searched)}".strip(": ")
    )
    if not (narrowed := {DECODE: _one_cache_head, FLASH: _one_flash_head}.get(model)):
        return family

    def screen(recipes: Sequence[Hashable], capture: Capture, wrong: Array) -> list[Hashable]:
        # The head with the most mismatches tells the most.
        worst = np.unravel_index(wrong.reshape(*wrong.shape[:2], -1).sum(axis=2).argmax(), wrong.shape[:2])
        part = narrowed(capture, *map(int, worst))
        return [x for x in recipes if not mismatches(respelled(part, spellings[x][0]), oracle)["out"].any()]

    q, k = inputs["q"], inputs["k"]
    cost = 4e7 + (400 * k.size * q.shape[1] / k.shape[1] if model == DECODE else 12 * q.size * k.shape[2])
    return replace(family, screen=screen, cost=lambda recipe: cost)


def _values(capture: Capture, name: str) -> list[Any]:
    model, inputs = capture.problem.model.name, capture.problem.inputs
    if model not in MODELS:
        return choices(model, name)
    if name == "splits":
        return _decode_splits(capture) if model == DECODE else _flash_splits(capture.problem)
    if name == "causal" and inputs["q"].shape[2:3] == (1,):  # one query sees every key
        return [False]
    if name == "is_causal" and inputs["q"].shape[2:3] == inputs["k"].shape[2:3]:  # `causal` is that mask
        return [False]
    special = {"block": [(1, 128), (128, 128)], "block_m": [16], "saturate": [False, True]}
    return special.get(name) or choices(model, name)  # type: ignore[return-value]


def _decode_splits(capture: Capture) -> list[int]:
    """One count for each way of dealing out the tiles. Above 32 the parts are merged in two rounds."""
    if shapes := [x.shape for name, x in capture.outputs.items() if name != "out"]:
        return list(shapes[0][2:3])
    lengths = np.unique(capture.problem.inputs["lengths"]).astype(np.int64)
    window = capture.problem.params.get("window", 0)
    tiles = -(-lengths // TILE_TOKENS) - (np.maximum(lengths - window, 0) // TILE_TOKENS if window else 0)
    counts: dict[Hashable, int] = {}
    for splits in range(1, MAX_SPLITS + 1):
        each = tuple(np.maximum(-(-tiles // splits), 1))
        counts.setdefault((each, splits > 32 and bool((tiles > 1).any())), splits)
    return list(counts.values())


def _flash_splits(problem: Problem) -> list[int]:
    """PyTorch's own count first, and then those that leave no split empty."""
    q, k, v = (problem.inputs[name] for name in "qkv")
    check_tensors(q, k, v)
    blocks = max(ceil_div(k.shape[2], block_keys(q.shape[3], True)), 1)
    counts = [ceil_div(blocks, ceil_div(blocks, count)) for count in range(1, MAX_SPLITS + 1)]
    usual = choose_splits(q.shape, k.shape, problem.params.get("multiprocessors", 132))
    return list(dict.fromkeys([usual, 1, 2, *counts]))


def _cores(problem: Problem, pins: Params) -> Cores:
    model, inputs = problem.model.name, problem.inputs
    if model == FLASH:
        return cores_for(model, inputs["q"], inputs["k"], pins)
    if model not in ("mma", "mx_gemm", "lmdeploy.gemm_fp8"):
        return {}
    a, b, accumulator = inputs["a"], inputs["b"], type_name(inputs["c"]) if "c" in inputs else "f32"

    def lookup(arch: str, instruction: Any = None, kind: Any = None) -> TensorCore:
        if model == "lmdeploy.gemm_fp8" or not (kind or "scale_a" in inputs):
            return tensor_core(a, b, arch, instruction, accumulator)
        scales = inputs.get("scale_a"), inputs.get("scale_b"), problem.params.get("scale_dtype")
        return scaled_core(*scaled_operands(a, b, *scales), arch, instruction, accumulator, kind)

    return cores_for(model, a, b, pins, lookup)


def _one_cache_head(capture: Capture, sequence: int, head: int) -> Capture:
    inputs = capture.problem.inputs
    lengths, kv_head = inputs["lengths"], head * inputs["k"].shape[1] // inputs["q"].shape[1]
    tokens = slice(int(lengths[:sequence].sum()), int(lengths[: sequence + 1].sum()))
    return _part(
        capture, np.s_[sequence, None, head, None], np.s_[tokens, kv_head, None], lengths=lengths[[sequence]]
    )


def _one_flash_head(capture: Capture, batch: int, head: int) -> Capture:
    inputs = capture.problem.inputs
    kv_head = head * inputs["k"].shape[1] // inputs["q"].shape[1]
    return _part(capture, np.s_[batch, None, head, None], np.s_[batch, None, kv_head, None])


def _part(capture: Capture, of_queries: Any, of_keys: Any, **whole: Array) -> Capture:
    inputs = capture.problem.inputs
    parts = {
        name: x[of_queries if name == "q" else of_keys] for name, x in inputs.items() if name not in whole
    }
    problem = replace(capture.problem, inputs={**parts, **whole})
    return Capture(problem, {"out": capture.outputs["out"][of_queries]})
