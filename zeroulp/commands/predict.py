"""`zeroulp predict`: the oracle's outputs for a capture's inputs."""

import os
import re
import shutil
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from zeroulp.commands import Outcome
from zeroulp.commands.settings import Reading, load_file
from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.dumps.capture_files import require_capture_name, save_capture
from zeroulp.conformance.dumps.readers.checkpoints import shards_of
from zeroulp.conformance.dumps.readers.tensor_files import open_tensors
from zeroulp.conformance.files import require_replaceable
from zeroulp.conformance.gpu_oracle import choose_oracle, predict_with
from zeroulp.reports import terminal
from zeroulp.reports.text import printable
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.models.model import Outline
from zeroulp.simulator.models.registry import get_model

_SOURCE = "predicted by zeroulp"


def predict(
    file: Path,
    out: Path,
    reading: Reading,
    rows: str | None,
    cols: str | None,
    oracle: str,
    force: bool,
    *,
    quiet: bool,
) -> Outcome:
    form = choose_oracle(oracle)
    require_capture_name(out)
    inputs = reading.loader.files((file,)) if os.path.exists(out) else []
    inputs += [shard for path in inputs for shard in shards_of(path)]
    if any(os.path.exists(path) and out.samefile(path) for path in inputs):
        raise InputError(f"{out} is an input file, whose tensors would be lost; give -o another name")
    require_replaceable(out, "predict", force, _is_prediction)
    try:
        capture = load_file(file, reading, form)
        if capture.unused:
            raise InputError(*capture.unused_notes)
        problem, chosen = capture.problem, [None, None]
        if rows is not None or cols is not None:
            shape = (0, 0, *problem.outline(form)["out"][0])[-2:]
            chosen = [_parse_indices("rows", rows, shape[0]), _parse_indices("cols", cols, shape[1])]
        elif problem.has_cheap_outline:  # an output can dwarf its inputs
            _require_room(out, problem.outline(form))
        with terminal.progress() as show:
            form = replace(form, on_progress=partial(show, str(file)))
            outputs, ran = predict_with(form, lambda given: problem.predict(given, *chosen))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    save_capture(out, Capture(replace(problem, inputs={}), outputs, {"source": _SOURCE}))
    listing = {name: {"dtype": type_name(x), "shape": list(x.shape)} for name, x in outputs.items()}
    if not quiet:
        tensors = ", ".join(f"{name} {entry['dtype']} {entry['shape']}" for name, entry in listing.items())
        where = ["The oracle ran on the GPU."] if ran == "gpu" else []
        print(*map(printable, [f"Wrote {out}: {tensors}", *where, *capture.notes]), sep="\n")
    return 0, {
        "file": str(out),
        "model": problem.model.name,
        "oracle": ran,
        "outputs": listing,
        "notes": capture.notes,
    }


def _is_prediction(path: Path) -> bool:
    """Whether this command wrote the file, and no inputs were added to it."""
    file = open_tensors(path)
    return file.metadata.get("source") == _SOURCE and file.entries.keys() <= {
        *get_model(file.metadata.get("model", "")).all_outputs
    }


def _require_room(out: Path, outline: Outline) -> None:
    size_bytes = sum(prod(shape) * dtype.itemsize for shape, dtype in outline.values())
    folder = next(filter(os.path.exists, Path(os.path.realpath(out)).parents))
    if size_bytes > (free_bytes := shutil.disk_usage(folder).free):
        raise InputError(
            f"the output is too large: it needs {size_bytes:,} bytes, but {folder} has {free_bytes:,} free; "
            "give -o another place, or predict chosen rows and columns"
        )


def _parse_indices(name: str, text: str | None, size: int) -> Any:
    if text is None:
        return None
    parts: list[Array] = []
    for part in text.replace(" ", "").split(","):
        if not re.fullmatch(r"-?\d{1,18}|(-?\d{1,18})?:(-?\d{1,18})?", part):
            raise InputError(f"--{name} {text!r:.60} must list indices and ranges, e.g. 0:8,100")
        bounds = [int(bound) if bound else None for bound in part.split(":")]
        parts.append(np.arange(size)[slice(*bounds)] if ":" in part else np.array(bounds))
    if size and not sum(map(len, parts)):
        raise InputError(f"--{name} {text} chooses none of the {size} {name}")
    return np.concatenate(parts)
