"""`zeroulp identify`: the models and parameters that reproduce a dump."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from zeroulp.commands import Outcome
from zeroulp.commands.settings import Reading
from zeroulp.conformance.families.registry import family_of
from zeroulp.conformance.identify.of_dump import identify_dump
from zeroulp.reports import terminal
from zeroulp.reports.text import printable
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.oracles import get_oracle


def identify(file: Path, reading: Reading, *, quiet: bool) -> Outcome:
    pins = reading.overrides
    try:
        dump = reading.loader.load((file,))
        with terminal.progress() as show:
            fits = identify_dump(dump, reading.model, pins, family_of, get_oracle(), partial(show, str(file)))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    fits.notes += reading.loader.ignored.notes
    if not quiet:
        print(*map(printable, str(fits).splitlines()), sep="\n")
    return 0 if fits else 1, {
        "fits": [asdict(fit) for fit in fits],
        "recipes": fits.recipes,
        "untested": fits.untested,
        "searched": fits.searched,
        "notes": fits.notes,
    }
