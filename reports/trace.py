"""A trace as lines for a terminal 100 columns wide."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from zeroulp.reports.text import count, printable, with_params

_Entry = Mapping[str, Any]

_WIDTH, _NUMBER = 98, 16
_FORMULAS = {"add": "{} + {}", "mul": "{} × {}", "fma": "{} × {} + {}"}
_ATTENTION_COLUMNS = {"top_score": "top score", "maximum": "maximum", "sum": "sum"}


def trace_lines(document: _Entry) -> list[str]:
    title = f"out{document['index']} of {with_params(document['model'], document['params'])}"
    lines = [*textwrap.wrap(title, _WIDTH), ""]
    ops = {step["op"] for step in document["steps"]}
    if "mma" in ops:
        lines.append(_line(_mma_columns("", "k", "exponent", "terms cut", "bits lost", "lost"), "value"))
    elif "tile" in ops:
        lines.append(_line(_attention_columns("", "tokens", *_ATTENTION_COLUMNS.values()), "value"))
    for step in document["steps"]:
        lines.append(_line(_words(step), _number(step.get("value", ""))))
    for output in document["outputs"]:
        lines += ["", *_comparison(output)]
    return [printable(line) for line in [*lines, *document["notes"]]]


def _line(words: str, value: str) -> str:
    return f"{words} {value:>{max(_WIDTH - len(words) - 1, 1)}}".rstrip()


def _number(value: float | str) -> str:
    """The fewest digits that tell it from every other float32. An input may be wider, and is given whole."""
    with np.errstate(over="ignore"):
        fits = isinstance(value, float) and float(np.float32(value)) == value
    return str(np.float32(value) if fits else value)


def _mma_columns(op: str, k: str, top: Any = "", cut: Any = "", bits: str = "", lost: str = "") -> str:
    return f"{op:16}{k:16}{top:>8}{cut:>11}{bits:>11}{lost:>14}"


def _attention_columns(op: str, tokens: str, *cells: str) -> str:
    return f"{op:16}{tokens:16}" + "".join(f"{cell:>{_NUMBER}}" for cell in cells)


def _words(step: _Entry) -> str:
    op = step["op"]
    if op == "mma":
        return _mma_words(step)
    if "maximum" in step:
        span = "{}–{}".format(*step["tokens"]) if "tokens" in step else ""
        if op == "merge":
            op, span = "merge, divide" if step["divided"] else op, count(step["parts"], "part")
        cells = (_number(step.get(key, "")) for key in _ATTENTION_COLUMNS)
        return _attention_columns("  tile" if op == "tile" else op, span, *cells)
    if "operands" not in step:
        what = f"{count(step['products'], 'product')}, exact" if "products" in step else step["format"]
        return f"{op:16}{what}"
    operands = [
        f"{name or ''} {_number(x)}".lstrip() for name, x in zip(step["names"], step["operands"], strict=True)
    ]
    suffix = "" if step.get("format", "f32") == "f32" else f".{step['format']}"
    name = f"{op}{suffix} {step.get('lane', '')}"
    formula = _FORMULAS[op].format(*operands) if op in _FORMULAS else " / ".join(operands)
    return f"{name.rstrip():15} {formula}"


def _mma_words(step: _Entry) -> str:
    name = f"{'mma' if step['starts_chain'] else '  +'} {step.get('lane', '')}"
    span = "{}–{}".format(*step["k"])
    if "lost" not in step:
        return _mma_columns(name, span)
    lost_bits = f"{step['term_bits_lost']} + {step['sum_bits_lost']}"
    return _mma_columns(name, span, step["exponent"], step["terms_cut"], lost_bits, f"{step['lost']:.6g}")


def _comparison(output: _Entry) -> list[str]:
    name = f"{output['tensor']}{output['index']}"
    lines = [f"{name}  oracle    {output['want']} ({output['want_bits']})"]
    if "got" in output:
        indent = " " * len(name)
        lines.append(f"{indent}  captured  {output['got']} ({output['got_bits']}): {_distance(output)}")
    return lines


def _distance(output: _Entry) -> str:
    if output["got_bits"] == output["want_bits"]:
        return "the same bits"
    if not output["ulps"]:
        return "the other zero" if output["ulps"] == 0 else "other bits"
    return f"{count(output['ulps'], 'ULP')} apart"
