"""One output's history: the real model runs on the least problem that holds it, and its steps are logged."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name, widen
from zeroulp.simulator.models.attention.decode_trace import attention_steps
from zeroulp.simulator.models.attention.flash_trace import flash_steps
from zeroulp.simulator.models.attention.torch_flash_attention import check_tensors
from zeroulp.simulator.models.matmul.lmdeploy_gemm import cut_k
from zeroulp.simulator.models.matmul.sglang_gemm_int8 import exact_sums
from zeroulp.simulator.models.matrices import SCALE_BLOCK
from zeroulp.simulator.models.registry import Outline, Problem
from zeroulp.simulator.oracles import get_oracle
from zeroulp.simulator.trace import Index, Log, Step

_ATTENTION, _FLASH = "lmdeploy.decode_attention", "torch.flash_attention"

_BLOCKS: dict[str, Callable[[Problem], Index]] = {
    "convert": lambda problem: (1,) * problem.inputs["x"].ndim,
    "sfu": lambda problem: (1,) * problem.inputs["x"].ndim,
    "lmdeploy.quantize_fp8": lambda problem: problem.params.get("block", (1, SCALE_BLOCK)),
    "lmdeploy.quantize_kv": lambda problem: (1, 1, problem.inputs["x"].shape[2]),
}
"""For the models of one tensor x, the shape of the part of x on which an output depends."""


class Element(NamedTuple):
    tensor: str
    at: Index
    value: Array
    """Of one element, in the output's type."""


class Trace(NamedTuple):
    steps: list[Step]
    outputs: list[Element]
    """The element of `out`, then any scale and zero that go with it."""


def checked_outline(problem: Problem) -> Outline:
    """As `Problem.outline`, but quick for attention too."""
    if problem.model.name == _FLASH:
        q, k, v = (problem.inputs[name] for name in "qkv")
        check_tensors(q, k, v)
        first = replace(problem, inputs={name: x[:1, :1, :1] for name, x in problem.inputs.items()})
        return {"out": (q.shape, first.predict(get_oracle())["out"].dtype)}
    if problem.model.name == _ATTENTION:
        problem = replace(problem, params={**problem.params, "window": 1})
    return problem.outline(get_oracle("numpy" if problem.model.takes("rows") else "auto"))


def trace_output(problem: Problem, index: Index) -> Trace:
    """For a problem that `checked_outline` has accepted, and an index within its `out`."""
    if problem.model.takes("rows") and problem.model.takes("oracle"):
        steps, outputs = _of_matrix(problem, index)
    elif problem.model.name == "mma":
        steps, outputs = _of_dot_product(problem, index)
    elif problem.model.name in _BLOCKS:
        steps, outputs = _of_block(problem, index)
    elif problem.model.name in (_ATTENTION, _FLASH):
        steps, value = (flash_steps if problem.model.name == _FLASH else attention_steps)(problem, index)
        outputs = [Element("out", index, value)]
    else:
        raise InputError(f"model {problem.model.name} cannot be traced; it must take rows, cols and oracle")
    out = outputs[0].value
    if out.dtype != np.float32 or not steps or steps[-1]["op"] == "load":
        steps.append({"op": "store", "format": type_name(out), "value": widen(out).item()})
    return Trace(steps, outputs)


def _of_matrix(problem: Problem, index: Index) -> Trace:
    *batch, row, col = index
    inputs, params = problem.inputs, problem.params
    factors = () if problem.model.name == "mx_gemm" else ("scale_a", "scale_b", "bias")  # its steps scale
    log = Log(
        k_order=_k_order(problem),
        lanes=("gate", "value") if params.get("gated_silu") else (),
        named={name: inputs[name] for name in factors if name in inputs},
        tile=batch[0] if batch else 0,
    )
    if "a" in inputs and inputs["a"].dtype == np.int8:
        a, b = (x[batch[0]] if x.ndim == 3 else x for x in (inputs["a"], inputs["b"]))
        log.add("int8 sum", exact_sums(a[row, None], b[col, None]).item(), products=a.shape[1])
    out = problem.predict(log.oracle(), [row], [col])["out"]
    return Trace(log.steps, [Element("out", index, out.reshape(-1, 1)[log.tile])])


def _of_dot_product(problem: Problem, index: Index) -> Trace:
    inputs = {name: x[index[0], None] for name, x in problem.inputs.items()}
    log = Log(k_order=_k_order(problem))
    log.add("load", widen(inputs["c"]).item(), format=type_name(inputs["c"]))
    out = replace(problem, inputs=inputs).predict(log.oracle())["out"]
    return Trace(log.steps, [Element("out", index, out)])


def _k_order(problem: Problem) -> Array:
    """The values of k in the order in which the model's chains take them."""
    k, rules = problem.inputs["a"].shape[-1] if "a" in problem.inputs else 0, problem.model.parameters
    if "k_groups" not in rules:
        return np.arange(k)
    cut = cut_k(
        k, *(problem.params.get(name, rules[name].default) for name in ("tile_k", "k_groups", "splits"))
    )
    return np.concatenate([ks for groups in cut for ks in groups])


def _of_block(problem: Problem, index: Index) -> Trace:
    sizes = _BLOCKS[problem.model.name](problem)
    which = tuple(i // size for i, size in zip(index, sizes, strict=True))
    within = tuple(i % size for i, size in zip(index, sizes, strict=True))
    part: Any = (slice(n * size, (n + 1) * size) for n, size in zip(which, sizes, strict=True))
    x = problem.inputs["x"][(*part, ...)]
    log = Log(within=within if x.size > 1 else None)
    log.add("load", widen(x[within]).item(), format=type_name(x))
    outputs = replace(problem, inputs={"x": x}).predict(log.oracle())
    out = Element("out", index, outputs.pop("out")[(*within, None)])
    return Trace(
        log.steps, [out, *(Element(name, which[: y.ndim], y.ravel()) for name, y in outputs.items())]
    )
