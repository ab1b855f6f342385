"""`zeroulp simulate`: a script inside `simulate()`, and a report on its launches."""

import os
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict
from pathlib import Path

from zeroulp.commands import Outcome, complain
from zeroulp.conformance.inspecting.listeners import listening
from zeroulp.conformance.inspecting.paths import shortened
from zeroulp.conformance.inspecting.script import Script
from zeroulp.conformance.observe.simulated import block
from zeroulp.conformance.observe.simulated.patches import patched
from zeroulp.conformance.observe.simulated.session import Autotune, Launch
from zeroulp.conformance.results import Document, Result
from zeroulp.reports import launches as report
from zeroulp.reports.folder import ReportFolder
from zeroulp.reports.text import aligned, describe, printable
from zeroulp.simulator.errors import InputError, KernelError, ToolUnavailable


def simulate(
    script: Path,
    arguments: list[str],
    seed: int,
    autotune: list[str],
    checks: bool,
    out: Path | None,
    *,
    quiet: bool,
) -> Outcome:
    if not os.path.isfile(script) or not os.access(script, os.R_OK):
        raise InputError(f"{script} is no file that can be read; give a Python script")
    code, error, launches, choice = 0, None, list[Launch](), _choice(autotune)
    folder = _begun(out) if out else None
    seen = Script(seed, out / "index.html" if out and folder else None)
    try:
        with (
            _printing_to_stderr() if quiet else nullcontext(),
            block.simulate(seed=seed, autotune=choice, checks=checks) as run,
            listening(seen),
        ):
            launches = run.inner_launches = run.launches
            run.preview = seen.preview
            _run_script(script, arguments)
    except (Exception, SystemExit) as raised:
        code, error = _failure(raised, script)
        code = 3 if raised is seen.undecided else code
        complain(error)
    statuses = {x.status for x in seen.verified}
    if not launches and not statuses and not code:
        code, error = 3, "the script launched no kernel, so nothing was simulated"
        complain(error)
    elif code != 2 and (any(x.broken_rule for x in launches) or statuses & {"wrong", "broken"}):
        code = 1
    elif not code and (any(x.error or x.doubts for x in launches) or statuses - {"right"}):
        code = 3
    if launches and not quiet:
        print(*report.describe(launches), sep="\n")
    if statuses and not quiet:
        print(*aligned([(x.status, printable(x.name)) for x in seen.verified]), sep="\n")
    page = _written(folder, seen, launches, code, error) if folder else None
    if out and page and not quiet:
        print(f"Report: {printable(out / 'index.html')}")
    records = [asdict(x) | {"configuration": report.plain(x.configuration)} for x in launches]
    document = {"device": "simulated", "seed": seed, "launches": records, "notes": report.notes(launches)}
    verified = [_entry(x) for x in seen.verified]
    return code, document | {"verified": verified, "page": page} | ({"error": error} if error else {})


def _entry(result: Result) -> dict[str, object]:
    return {"name": result.name, "status": result.status, "summary": describe(result)}


def _begun(out: Path) -> ReportFolder | None:
    """The script runs whatever becomes of its report. It may change the working folder."""
    try:
        return ReportFolder(out.absolute())
    except InputError as error:
        complain(f"no report: {error}")
        return None


def _written(
    folder: ReportFolder, seen: Script, launches: list[Launch], code: int, error: str | None
) -> str | None:
    try:
        results = seen.results(launches)
        # A script that failed for a reason of its own must not leave a report that passes.
        unfinished = shortened(error or "") if code and all(x.has_passed for x in results) else ""
        notes = report.notes(launches) if launches else []
        return str(folder.write(Document(notes=notes, results=results), unfinished))
    except Exception as failure:  # the exit code still stands
        complain(f"no report: {failure}")
        return None


def _choice(words: list[str]) -> Autotune:
    if words in ([], ["first"], ["all"]):
        return "all" if words == ["all"] else "first"
    pairs = [word.partition("=")[::2] for word in words]
    if not all(name and number.isdecimal() for name, number in pairs):
        raise InputError(f"--autotune is {' '.join(words):.80}, but must be first, all, or KERNEL=NUMBER")
    return {name: int(number) for name, number in pairs}


def _run_script(script: Path, arguments: list[str]) -> None:
    """As `python SCRIPT ARGS` would."""
    folder = str(script.resolve().parent)
    with patched(sys, "argv", [str(script), *arguments]), patched(sys, "path", [folder, *sys.path]):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise


def _failure(error: BaseException, script: Path) -> tuple[int, str]:
    """The exit code and the message. The script's part of the traceback is printed."""
    if isinstance(error, SystemExit):
        return 1, f"the script exited with {error.code}"
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != str(script):
        frames = frames.tb_next
    if isinstance(error, KernelError | InputError | ToolUnavailable):
        code = 1 if isinstance(error, KernelError) else 2 if isinstance(error, InputError) else 3
        return code, str(error) + (f" (from {script}:{frames.tb_lineno})" if frames else "")
    traceback.print_exception(type(error), error, frames)
    first_line = f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
    return 1 if isinstance(error, AssertionError) else 3, f"the script raised {first_line}"


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Standard output is for the JSON alone, so C code and child processes are kept off it too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
