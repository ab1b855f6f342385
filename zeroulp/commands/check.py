"""`zeroulp check`: captures against the oracle."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from zeroulp.commands import OUT_OF_MEMORY, Outcome, complain
from zeroulp.commands.settings import Reading, load_file
from zeroulp.commands.verdicts import conclude, flags
from zeroulp.conformance.captures import check_capture, find_captures
from zeroulp.conformance.results import Result
from zeroulp.reports import terminal
from zeroulp.reports.attachments import is_attachment
from zeroulp.reports.folder import ReportFolder
from zeroulp.reports.text import count, shell_command
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.oracles import get_oracle


def check(paths: list[Path], out: Path | None, reading: Reading, oracle: str, *, quiet: bool) -> Outcome:
    files, left_out = find_captures(paths, is_attachment)
    _, form = reading.overrides, get_oracle(oracle)
    folder = ReportFolder(out, inputs=files) if out else None
    options = flags(oracle=oracle) + reading.words
    results = []
    with terminal.progress() as show:
        for done, path in enumerate(files):
            on_progress = partial(_show_part, show, str(path), done, len(files))
            try:
                capture = load_file(path, reading)
                result = check_capture(str(path), capture, replace(form, on_progress=on_progress))
            except (InputError, MemoryError) as error:  # one bad file does not stop the others
                message = OUT_OF_MEMORY if isinstance(error, MemoryError) else str(error)
                complain(f"{path}: {message}")
                result = Result(str(path), reading.model, "error", "capture", message=message)
            if result.status != "exact":
                argument = f"./{path}" if str(path).startswith("-") else path
                result = replace(result, command=shell_command("zeroulp", "check", argument, *options))
            if folder and result.status == "differs":
                result = folder.keep(result, capture, None if reading.words else path)
            if not quiet and result.status != "error":
                terminal.print_result(asdict(result))
            results.append(result)
    note = f"Left out: {count(left_out, 'capture')} that a report saved. To check such files, name them."
    refused = [result.status == "error" for result in results]
    code, document = conclude(results, [note] if left_out else [], folder, quiet or all(refused))
    return 2 if any(refused) else code, document


def _show_part(
    show: Callable[[str, float], None], label: str, done: int, total: int, fraction: float
) -> None:
    show(label, (done + fraction) / total)
