"""`zeroulp doctor`: what this machine can run."""

from dataclasses import asdict

from zeroulp.commands import Outcome
from zeroulp.conformance.observe.doctor import examine
from zeroulp.reports import terminal


def doctor(*, quiet: bool) -> Outcome:
    findings = examine()
    if not quiet:
        terminal.print_table([("ok" if found.ok else "no", found.name, found.text) for found in findings])
    return 0, {"checks": [asdict(found) for found in findings]}
