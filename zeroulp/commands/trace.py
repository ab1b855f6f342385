"""`zeroulp trace`: how one output of a capture came about."""

import math
import re
from pathlib import Path
from typing import Any

from zeroulp.commands import Outcome
from zeroulp.commands.settings import Reading, load_file
from zeroulp.conformance.compare import ulp_distance
from zeroulp.conformance.dumps.capture import typed_outputs
from zeroulp.reports.trace import trace_lines
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits, type_name, widen
from zeroulp.simulator.trace import Element


def trace(file: Path, at: str, reading: Reading, *, quiet: bool) -> Outcome:
    try:
        capture = load_file(file, reading)
        outline = capture.problem.outline()
        captured, index = typed_outputs(capture, outline), _parse_index(at, outline["out"][0])
        steps, outputs = capture.problem.trace(index)
        compared = [_compare(output, captured.get(output.tensor)) for output in outputs]
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    document = {
        "file": str(file),
        "model": capture.problem.model.name,
        "params": dict(capture.problem.params),
        "index": list(index),
        "steps": steps,
        "outputs": compared,
        "notes": capture.notes + capture.unused_notes,
    }
    if not quiet:
        print(*trace_lines(document), sep="\n")
    return 0, _for_json(document)


def _parse_index(text: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Brackets are allowed, so that an index can be pasted from a failure. Negatives count from the end."""
    if 0 in shape:
        raise InputError(f"out is {list(shape)}, so it has no element to trace")
    parts = [part.strip() for part in inner.split(",")] if (inner := text.strip("[]() ")) else []
    if len(parts) != len(shape) or not all(
        re.fullmatch(r"-?\d{1,18}", part) and -size <= int(part) < size
        for part, size in zip(parts, shape, strict=True)
    ):
        first, last = ",".join("0" * len(shape)), ",".join(str(size - 1) for size in shape)
        choice = f"one from {first} to {last}" if shape else "[]"
        raise InputError(f"--at {text!r:.60} is not an index of out, which is {list(shape)}; give {choice}")
    return tuple(int(part) % size for part, size in zip(parts, shape, strict=True))


def _compare(output: Element, captured: Array | None) -> dict[str, Any]:
    entry = {"tensor": output.tensor, "index": list(output.at), "dtype": type_name(output.value)}
    values, distance = {"want": output.value}, {}
    if captured is not None:
        values["got"] = captured[(*output.at, None)]
        ulps = ulp_distance(values["got"], output.value).item()
        distance = {"ulps": None if ulps < 0 else ulps}
    for key, x in values.items():
        entry |= {key: widen(x).item(), f"{key}_bits": f"0x{bits(x).item():0{2 * x.itemsize}x}"}
    return entry | distance


def _for_json(x: Any) -> Any:
    """JSON has no NaN or infinity, so those become text, as in results.json."""
    if isinstance(x, dict):
        return {key: _for_json(value) for key, value in x.items()}
    if isinstance(x, list):
        return [_for_json(value) for value in x]
    return str(x) if isinstance(x, float) and not math.isfinite(x) else x
