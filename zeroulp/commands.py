"""What each command does. Each returns its exit code and its JSON object, and prints text unless `quiet`."""

import inspect
import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from zeroulp.conformance.benchmarks import all_benchmarks, measure
from zeroulp.conformance.captures import Capture, check_capture, find_captures, load_capture, save_capture
from zeroulp.conformance.cases import select
from zeroulp.conformance.doctor import examine
from zeroulp.conformance.files import make_folder, write_atomically
from zeroulp.conformance.results import Result, to_document
from zeroulp.conformance.runner import Runner
from zeroulp.conformance.studies import studies_for
from zeroulp.conformance.suites import all_cases
from zeroulp.conformance.suites.sfu import measure_tables
from zeroulp.reports import terminal
from zeroulp.reports.text import printable
from zeroulp.semaphore_command import semaphore as semaphore
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.models import MODELS, get_model
from zeroulp.simulator.oracles import get_oracle
from zeroulp.simulator.special_functions import pack_tables, table

OUT_OF_MEMORY = "out of memory; use a smaller problem, or predict chosen rows and columns"
Outcome = tuple[int, dict[str, Any]]


def complain(message: str) -> None:
    print(f"zeroulp: {printable(message)}", file=sys.stderr)


def run(
    keyword: str | None, device: str, out: Path, recordings: Path | None, oracle: str, *, quiet: bool
) -> Outcome:
    cases, runner = select(all_cases(), keyword), Runner(device, get_oracle(oracle), recordings)
    make_folder(out)
    return _conclude(_run_cases(runner, cases, quiet), runner.notes, out, quiet)


def record(keyword: str | None, recordings: Path | None, oracle: str, *, quiet: bool) -> Outcome:
    cases, runner = select(all_cases(), keyword), Runner("gpu", get_oracle(oracle), recordings, record=True)
    results = _run_cases(runner, cases, quiet)
    runner.recordings.drop_unused_outputs()
    return _conclude(results, [f"Recordings are in {runner.recordings.folder}"], None, quiet)


def _run_cases(runner: Runner, cases: list[Any], quiet: bool) -> list[Result]:
    results = []
    with terminal.progress() as show:
        for done, case in enumerate(cases):
            show(case.name, done / len(cases))
            results.append(runner.run(case))
            if not quiet and results[-1].status != "exact":
                terminal.print_result(asdict(results[-1]))
    return results


def check(
    paths: list[Path], out: Path | None, model: str | None, settings: list[str], oracle: str, *, quiet: bool
) -> Outcome:
    files, overrides, form = find_captures(paths), _parse_settings(model, settings), get_oracle(oracle)
    if out:
        make_folder(out)
    results = []
    with terminal.progress() as show:
        for done, path in enumerate(files):
            on_progress = partial(_show_part, show, str(path), done, len(files))
            try:
                capture = load_capture(path, model, overrides)
                results.append(check_capture(str(path), capture, replace(form, on_progress=on_progress)))
            except (InputError, MemoryError) as error:  # one bad file does not stop the others
                message = OUT_OF_MEMORY if isinstance(error, MemoryError) else str(error)
                complain(f"{path}: {message}")
                results.append(Result(str(path), model, "error", "capture", message=message))
            else:
                if not quiet:
                    terminal.print_result(asdict(results[-1]))
    refused = [result.status == "error" for result in results]
    code, document = _conclude(results, [], out, quiet or all(refused))
    return 2 if any(refused) else code, document


def _show_part(
    show: Callable[[str, float], None], label: str, done: int, total: int, fraction: float
) -> None:
    show(label, (done + fraction) / total)


def _conclude(results: list[Result], notes: list[str], out: Path | None, quiet: bool) -> Outcome:
    document, statuses = to_document(results, notes), {result.status for result in results}
    document["studies"] = studies_for(results, get_oracle()) if out else {}
    if not quiet:
        terminal.print_summary(document)
    if out:
        from zeroulp.reports.folder import write_report  # matplotlib is slow to import

        page = write_report(out, document)
        if not quiet:
            print(f"Report: {printable(page)}")
    return 1 if "differs" in statuses else 0 if statuses == {"exact"} else 3, document


def predict(
    file: Path,
    out: Path,
    model: str | None,
    settings: list[str],
    rows: str | None,
    cols: str | None,
    oracle: str,
    *,
    quiet: bool,
) -> Outcome:
    overrides, form = _parse_settings(model, settings), get_oracle(oracle)
    if os.path.exists(out) and os.path.exists(file) and out.samefile(file):
        raise InputError(f"{out} is the input file, whose tensors would be lost; give -o another name")
    try:
        capture = load_capture(file, model, overrides)
        problem, chosen = capture.problem, [None, None]
        if rows is not None or cols is not None:
            shape = (0, 0, *problem.outline(form)["out"][0])[-2:]
            chosen = [_parse_indices("rows", rows, shape[0]), _parse_indices("cols", cols, shape[1])]
        with terminal.progress() as show:
            outputs = problem.predict(replace(form, on_progress=partial(show, str(file))), *chosen)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    save_capture(out, Capture(replace(problem, inputs={}), outputs, {"source": "predicted by zeroulp"}))
    listing = {name: {"dtype": type_name(x), "shape": list(x.shape)} for name, x in outputs.items()}
    if not quiet:
        tensors = ", ".join(f"{name} {entry['dtype']} {entry['shape']}" for name, entry in listing.items())
        print(*map(printable, [f"Wrote {out}: {tensors}", *capture.notes]), sep="\n")
    return 0, {
        "file": str(out),
        "model": problem.model.name,
        "oracle": form.name,
        "outputs": listing,
        "notes": capture.notes,
    }


def _parse_settings(model: str | None, settings: list[str]) -> dict[str, Any]:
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


def sfu_tables(out: Path, *, quiet: bool) -> Outcome:
    tables = measure_tables()
    write_atomically(out, pack_tables(tables))
    differing = {name: int(np.count_nonzero(results != table(name))) for name, results in tables.items()}
    if not quiet:
        print(f"Wrote {printable(out)}")
        for name, count in differing.items():
            print(f"{name}: {count:,} of {len(tables[name]):,} entries differ from the shipped table")
    return int(any(differing.values())), {"file": str(out), "mismatches": differing}


def doctor(*, quiet: bool) -> Outcome:
    findings = examine()
    if not quiet:
        terminal.print_table([("ok" if found.ok else "no", found.name, found.text) for found in findings])
    return 0, {"checks": [asdict(found) for found in findings]}


def bench(keyword: str | None, *, quiet: bool) -> Outcome:
    benchmarks, measured = select(all_benchmarks(), keyword, "benchmark"), []
    with terminal.progress() as show:
        for done, benchmark in enumerate(benchmarks):
            show(benchmark.name, done / len(benchmarks))
            measured.append(measure(benchmark))
    ran = [m for m in measured if m.ours is not None]
    if not quiet and ran:
        rows = [("benchmark", "unit", "ours", "peer", "ratio", "mismatches", "peer and hardware")]
        for m in ran:
            peer, ratio = (f"{m.peer:.4g}", f"{m.ours / m.peer:.3g}×") if m.peer and m.ours else ("", "")
            rows.append(
                (
                    m.name,
                    m.unit,
                    f"{m.ours:.4g}",
                    peer,
                    ratio,
                    str(m.mismatches),
                    f"{m.peer_name or m.note}; {m.hardware}",
                )
            )
        terminal.print_table(rows)
    for note in dict.fromkeys(m.note for m in measured if m.ours is None):
        complain(f"{', '.join(m.name for m in measured if m.note == note)}: {note}")
    code = 1 if any(m.mismatches for m in ran) else 0 if ran else 3
    return code, {"benchmarks": [asdict(m) for m in measured]}
