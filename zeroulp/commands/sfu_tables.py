"""`zeroulp sfu-tables`: the special function unit's tables, measured again."""

from pathlib import Path

import numpy as np

from zeroulp.commands import Outcome
from zeroulp.conformance.dumps.readers.archives import Archive
from zeroulp.conformance.files import require_replaceable, write_atomically
from zeroulp.conformance.suites.sfu import measure_tables
from zeroulp.reports.text import printable
from zeroulp.simulator.arithmetic.sfu_tables import TABLES, pack_tables, table


def sfu_tables(out: Path, force: bool, *, quiet: bool) -> Outcome:
    require_replaceable(out, "sfu-tables", force, _holds_tables)
    tables = measure_tables()
    write_atomically(out, pack_tables(tables))
    differing = {name: int(np.count_nonzero(results != table(name))) for name, results in tables.items()}
    if not quiet:
        print(f"Wrote {printable(out)}")
        for name, count in differing.items():
            print(f"{name}: {count:,} of {len(tables[name]):,} entries differ from the shipped table")
    return int(any(differing.values())), {"file": str(out), "mismatches": differing}


def _holds_tables(path: Path) -> bool:
    return Archive(path).members.keys() == Archive(TABLES).members.keys()
