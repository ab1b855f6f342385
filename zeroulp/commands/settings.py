"""The flags that say how to read a user's file."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from zeroulp.conformance.dumps.assumptions import refuse_misreadings
from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.dumps.ignored import Ignored
from zeroulp.conformance.dumps.own_models import load_installed, load_model
from zeroulp.conformance.dumps.readers.raw import RawLayout
from zeroulp.conformance.dumps.sources import DumpLoader
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.oracles import Oracle


@dataclass(frozen=True)
class Reading:
    """--model, --set, --map, --with, --raw and --ignore, as they were typed."""

    model: str | None = None
    settings: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    others: tuple[Path, ...] = ()
    raw: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()

    @property
    def overrides(self) -> dict[str, Any]:
        return parse_settings(self.model, list(self.settings))

    @cached_property
    def loader(self) -> DumpLoader:
        parts = (part for text in self.names for part in text.split(","))
        mapped, raw = dict(_split("--map", part, "OURS=THEIRS, e.g. b=w1") for part in parts), {}
        for text in self.raw:
            name, layout = _split("--raw", text, "NAME=TYPE:SHAPE, e.g. a=e4m3:128x512")
            try:
                raw[Path(name).name.lower()] = RawLayout.parse(layout)
            except InputError as error:
                raise InputError(f"--raw {text!r:.60}: {error}") from None
        return DumpLoader(mapped, raw, self.others, Ignored(self.ignore))

    @property
    def words(self) -> list[object]:
        """The flags again, for a command that repeats a failure."""
        flags: dict[str, tuple[object, ...]] = {
            "--model": (self.model,) if self.model else (),
            "--set": self.settings,
            "--map": self.names,
            "--with": self.others,
            "--raw": self.raw,
            "--ignore": self.ignore,
        }
        return [word for flag, values in flags.items() for value in values for word in (flag, value)]


def load_file(file: Path, reading: Reading, oracle: str | Oracle = "auto") -> Capture:
    """Read one dump and test its assumptions. Its notes are complete, and errors leave the path out."""
    capture = reading.loader.load((file,)).capture(reading.model, reading.overrides)
    refuse_misreadings(capture, oracle)
    return replace(capture, notes=capture.remarks + reading.loader.ignored.notes, assumptions=[])


def parse_settings(model: str | None, settings: list[str]) -> dict[str, Any]:
    load_installed()
    if model is not None:
        load_model(model)
    values = {}
    for setting in settings:
        key, text = _split("--set", setting, "KEY=VALUE, e.g. promote_every=128")
        try:
            values[key] = json.loads(
                {"true": "true", "false": "false", "none": "null"}.get(text.lower(), text)
            )
        except (ValueError, RecursionError):
            values[key] = text
    return values


def _split(flag: str, text: str, form: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise InputError(f"{flag} {text!r:.60} must look like {form}")
    return key, value
