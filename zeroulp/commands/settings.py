"""The flags that say how to read a user's file."""

import json
from typing import Any

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.models import get_model


def parse_settings(model: str | None, settings: list[str]) -> dict[str, Any]:
    if model is not None:
        get_model(model)
    values = {}
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not (key and equals):
            raise InputError(f"--set {setting!r:.60} must look like KEY=VALUE, e.g. promote_every=128")
        try:
            values[key] = json.loads(
                {"true": "true", "false": "false", "none": "null"}.get(text.lower(), text)
            )
        except (ValueError, RecursionError):
            values[key] = text
    return values
