"""`zeroulp models`: the models and their parameters."""

import inspect
import json
from typing import Any

from zeroulp.commands import Outcome
from zeroulp.reports import terminal
from zeroulp.simulator.models import MODELS


def models(*, quiet: bool) -> Outcome:
    listing: list[dict[str, Any]] = []
    for model in MODELS.values():
        params: list[dict[str, Any]] = [
            {
                "name": p.name,
                "values": p.rule,
                "required": p.default is inspect.Parameter.empty,
                "default": None if p.default is inspect.Parameter.empty else p.default,
            }
            for p in model.parameters.values()
        ]
        inputs = [{"name": name, "required": required} for name, required in model.inputs.items()]
        listing.append(
            {
                "name": model.name,
                "summary": model.summary,
                "inputs": inputs,
                "outputs": model.all_outputs,
                "params": params,
            }
        )
        if not quiet:
            tensors = ", ".join(name if required else f"[{name}]" for name, required in model.inputs.items())
            print(f"{model.name}({tensors}) -> {', '.join(model.all_outputs)}\n  {model.summary}")
            terminal.print_table([("", p["name"], _default_text(p), p["values"]) for p in params])
            print()
    return 0, {"models": listing}


def _default_text(param: dict[str, Any]) -> str:
    if param["required"]:
        return "required"
    return "optional" if param["default"] is None else "= " + json.dumps(param["default"]).strip('"')
