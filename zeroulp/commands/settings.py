"""The flags that say how to read a user's file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zeroulp.conformance.captures import Capture
from zeroulp.conformance.dumps import Dump, open_dump
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.models import get_model


@dataclass(frozen=True)
class Reading:
    """--model, --set, --map, --with and --raw, as they were typed."""

    model: str | None = None
    settings: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    others: tuple[Path, ...] = ()
    raw: tuple[str, ...] = ()

    @property
    def overrides(self) -> dict[str, Any]:
        return parse_settings(self.model, list(self.settings))

    @property
    def words(self) -> list[object]:
        """The flags again, for a command that repeats a failure."""
        flags: dict[str, tuple[object, ...]] = {
            "--model": (self.model,) if self.model else (),
            "--set": self.settings,
            "--map": self.names,
            "--with": self.others,
            "--raw": self.raw,
        }
        return [word for flag, values in flags.items() for value in values for word in (flag, value)]


def open_file(file: Path, reading: Reading) -> Dump:
    """For a command that chooses the model itself. Errors leave the path out."""
    return open_dump(file)


def load_file(file: Path, reading: Reading) -> Capture:
    """Errors leave the path out."""
    return open_file(file, reading).capture(reading.model, reading.overrides)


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
