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
from zeroulp.conformance.observe.simulated import block
from zeroulp.conformance.observe.simulated.patches import patched
from zeroulp.conformance.observe.simulated.session import Autotune, Launch
from zeroulp.reports import launches as report
from zeroulp.simulator.errors import InputError, KernelError, ToolUnavailable


def simulate(
    script: Path, arguments: list[str], seed: int, autotune: list[str], checks: bool, *, quiet: bool
) -> Outcome:
    if not os.path.isfile(script) or not os.access(script, os.R_OK):
        raise InputError(f"{script} is no file that can be read; give a Python script")
    code, error, launches = 0, None, list[Launch]()
    try:
        with (
            _printing_to_stderr() if quiet else nullcontext(),
            block.simulate(seed=seed, autotune=_choice(autotune), checks=checks) as run,
        ):
            launches = run.launches
            _run_script(script, arguments)
    except (Exception, SystemExit) as raised:
        code, error = _failure(raised, script)
        complain(error)
    if not launches and not code:
        code, error = 3, "the script launched no kernel, so nothing was simulated"
        complain(error)
    elif code != 2 and any(launch.broken_rule for launch in launches):
        code = 1
    elif not code and any(launch.error or launch.doubts for launch in launches):
        code = 3
    if launches and not quiet:
        print(*report.describe(launches), sep="\n")
    records = [asdict(x) | {"configuration": report.plain(x.configuration)} for x in launches]
    document = {"device": "simulated", "seed": seed, "launches": records, "notes": report.notes(launches)}
    return code, document | ({"error": error} if error else {})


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
