"""`zeroulp check`: captures against the oracle."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from zeroulp.commands import OUT_OF_MEMORY, Outcome, complain
from zeroulp.commands.settings import parse_settings
from zeroulp.commands.verdicts import conclude
from zeroulp.conformance.captures import check_capture, find_captures, load_capture
from zeroulp.conformance.files import make_folder
from zeroulp.conformance.results import Result
from zeroulp.reports import terminal
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.oracles import get_oracle


def check(
    paths: list[Path], out: Path | None, model: str | None, settings: list[str], oracle: str, *, quiet: bool
) -> Outcome:
    files, overrides, form = find_captures(paths), parse_settings(model, settings), get_oracle(oracle)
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
    code, document = conclude(results, [], out, quiet or all(refused))
    return 2 if any(refused) else code, document


def _show_part(
    show: Callable[[str, float], None], label: str, done: int, total: int, fraction: float
) -> None:
    show(label, (done + fraction) / total)
