"""One output's history: the real model runs on the least problem that holds it, and its steps are logged."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from zeroulp.simulator.formats import type_name, widen
from zeroulp.simulator.models.attention.decode_trace import attention_steps
from zeroulp.simulator.models.attention.flash_trace import flash_steps
from zeroulp.simulator.models.attention.torch_flash_attention import check_tensors
from zeroulp.simulator.models.matrices import SCALE_BLOCK
from zeroulp.simulator.models.model import Outline, Problem
from zeroulp.simulator.oracles import get_oracle
from zeroulp.simulator.trace import Element, Index, Log, Trace

_ATTENTION, _FLASH = "lmdeploy.decode_attention", "torch.flash_attention"

_BLOCKS: dict[str, Callable[[Problem], Index]] = {
    "convert": lambda problem: (1,) * problem.inputs["x"].ndim,
    "sfu": lambda problem: (1,) * problem.inputs["x"].ndim,
    "lmdeploy.quantize_fp8": lambda problem: problem.params.get("block", (1, SCALE_BLOCK)),
    "lmdeploy.quantize_kv": lambda problem: (1, 1, problem.inputs["x"].shape[2]),
}
"""For the models of one tensor x, the shape of the part of x on which an output depends."""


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
    if problem.model.name in _BLOCKS:
        return _of_block(problem, index).with_store()
    if problem.model.name in (_ATTENTION, _FLASH):
        steps, value = (flash_steps if problem.model.name == _FLASH else attention_steps)(problem, index)
        return Trace(steps, [Element("out", index, value)]).with_store()
    return problem.trace(index)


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
