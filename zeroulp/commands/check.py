"""`zeroulp check`: captures against the oracle."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from zeroulp.commands import OUT_OF_MEMORY, Outcome, complain
from zeroulp.commands.settings import Reading
from zeroulp.commands.verdicts import conclude, flags
from zeroulp.conformance.diagnosis.time_limit import Patience
from zeroulp.conformance.dumps.capture import IncompleteError
from zeroulp.conformance.dumps.ignored import ignore_flags
from zeroulp.conformance.gpu_oracle import choose_oracle
from zeroulp.conformance.results import Result
from zeroulp.conformance.verdict import Measure, check_capture
from zeroulp.reports import terminal
from zeroulp.reports.attachments import is_attachment
from zeroulp.reports.folder import ReportFolder
from zeroulp.reports.text import count, shell_command
from zeroulp.simulator.errors import InputError


def check(
    paths: list[Path], out: Path | None, plots: bool, reading: Reading, oracle: str, *, quiet: bool
) -> Outcome:
    if plots and not out:
        raise InputError("--plots needs a report's folder to draw in; add --out DIR")
    overrides, loader, form = reading.overrides, reading.loader, choose_oracle(oracle)
    sources, copies = loader.find(paths, is_attachment)
    folder = ReportFolder(out, plots) if out else None
    options = flags(oracle=oracle) + reading.words
    measure: Measure = "always" if folder or quiet else "failures"  # only a report and the JSON show the rest
    results, printer = [], terminal.ResultPrinter()
    patience = Patience() if quiet else Patience(announce=printer.announce)

    with terminal.progress() as show:
        for done, source in enumerate(sources):
            path = source[0]
            on_progress = partial(_show_part, show, str(path), done, len(sources))
            try:
                capture = loader.load(source).capture(reading.model, overrides)
                result = check_capture(
                    str(path),
                    capture,
                    replace(form, on_progress=on_progress),
                    measure=measure,
                    patience=patience,
                )
            except (InputError, MemoryError) as error:  # one bad file does not stop the others
                message = OUT_OF_MEMORY if isinstance(error, MemoryError) else str(error)
                if path not in paths and not isinstance(error, IncompleteError):
                    message += (
                        f"; or if it is no dump, {ignore_flags([f'{path}/' if path.is_dir() else str(path)])}"
                    )
                complain(f"{path}: {message}")
                result = Result(str(path), reading.model, "error", "capture", message=message)
            if result.status != "exact":
                arguments = [f"./{x}" if str(x).startswith("-") else x for x in source]
                result = replace(result, command=shell_command("zeroulp", "check", *arguments, *options))
            if folder and result.status == "differs":
                result = folder.keep(result, capture, None if reading.words or source[1:] else path)
            if not quiet and result.status != "error":
                printer.print(result)
            results.append(result)
    notes = loader.ignored.notes
    if copies:
        notes.append(
            f"Left out: {count(copies, 'capture')} that a report saved. To check such files, name them."
        )
    refused = [result.status == "error" for result in results]
    code, document = conclude(results, notes, folder, quiet or all(refused), form)
    return 2 if any(refused) else code, document


def _show_part(
    show: Callable[[str, float], None], label: str, done: int, total: int, fraction: float
) -> None:
    show(label, (done + fraction) / total)
