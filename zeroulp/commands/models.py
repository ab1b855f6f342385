"""`zeroulp models`: the models and their parameters, and the architectures."""

import inspect
import json
import sys
from typing import Any

from zeroulp.commands import Outcome
from zeroulp.conformance.dumps.interpretation import settable
from zeroulp.conformance.dumps.own_models import load_installed, load_model
from zeroulp.reports import terminal
from zeroulp.simulator.architectures import ARCHITECTURES, NO_FLOOR, TensorCore
from zeroulp.simulator.models.registry import all_models

_USUAL_SETTINGS = ("a_dtype", "b_dtype", "b_layout")
_EVIDENCE = {
    "measured": "measured by us on an H100",
    "public vectors": "confirmed on hardware vectors that F. A. Khattak and M. Mikaitis published",
    "literature": "from the literature only: MMA-Sim, by P. Xie, Y. Wang, F. Yang and M. Yang",
}


def models(only: str | None, details: bool, *, quiet: bool) -> Outcome:
    listing: list[dict[str, Any]] = []
    for failure in load_installed().values():
        print(f"zeroulp: {failure}", file=sys.stderr)
    for model in [load_model(only)] if only else all_models().values():
        coverage = model.architectures
        params: list[dict[str, Any]] = [
            {
                "name": p.name,
                "values": " | ".join(coverage.archs) if p.name == "arch" and not p.choices else p.rule,
                "required": p.default is inspect.Parameter.empty,
                "default": None if p.default is inspect.Parameter.empty else p.default,
            }
            for p in settable(model).values()
            if p.name in (*model.parameters, *_USUAL_SETTINGS)
        ]
        inputs = [{"name": name, "required": required} for name, required in model.inputs.items()]
        listing.append(
            {
                "name": model.name,
                "summary": model.summary,
                "inputs": inputs,
                "outputs": model.all_outputs,
                "params": params,
                "evidence": coverage.evidence,
            }
        )
        if (only or details) and not quiet:
            tensors = ", ".join(name if required else f"[{name}]" for name, required in model.inputs.items())
            print(f"{model.name}({tensors}) -> {', '.join(model.all_outputs)}\n  {model.summary}")
            print(f"  Evidence: {coverage.evidence}.")
            terminal.print_table([("", p["name"], _default_text(p), p["values"]) for p in params])
            print()
    rows = [_row(arch, core) for arch, cores in ARCHITECTURES.items() for core in cores]
    if not (quiet or only or details):
        terminal.print_table([(entry["name"], entry["summary"]) for entry in listing])
        print("\nFor a model's tensors and parameters, add --model NAME. For everything, add --details.")
    if details and not (quiet or only):
        heading = "arch", "instruction", "operands", "sum", "products", "F", "kept", "floor", "evidence"
        terminal.print_table([heading, *map(_cells, rows)])
        print("", *(f"{name}: {words}" for name, words in _EVIDENCE.items()), sep="\n")
    return 0, {"models": listing, "architectures": rows, "evidence": _EVIDENCE}


def _row(arch: str, core: TensorCore) -> dict[str, Any]:
    return {
        "arch": arch,
        "instruction": core.instruction,
        "kind": core.kind,
        "operands": ["tf32" if name == "f32" else name for name in core.operands],
        "accumulator": core.accumulator.name,
        "products": core.products,
        "widened": core.widened,
        "aligned_bits": core.aligned_bits,
        "kept_bits": core.kept_bits,
        "floor": None if core.floor_exponent == NO_FLOOR else core.floor_exponent,
        "evidence": core.evidence,
    }


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    kind = row["kind"] or ("widened" if row["widened"] else "")
    instruction = f"{row['instruction']} {kind}".strip()
    numbers = (str(row[key] or "") for key in ("products", "aligned_bits", "kept_bits", "floor"))
    return row["arch"], instruction, " ".join(row["operands"]), row["accumulator"], *numbers, row["evidence"]


def _default_text(param: dict[str, Any]) -> str:
    if param["required"]:
        return "required"
    return "optional" if param["default"] is None else "= " + json.dumps(param["default"]).strip('"')
