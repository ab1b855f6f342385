"""`zeroulp sfu-tables`: the special function unit's tables, measured again."""

from pathlib import Path

import numpy as np

from zeroulp.commands import Outcome
from zeroulp.conformance.files import write_atomically
from zeroulp.conformance.suites.sfu import measure_tables
from zeroulp.reports.text import printable
from zeroulp.simulator.special_functions import pack_tables, table


def sfu_tables(out: Path, *, quiet: bool) -> Outcome:
    tables = measure_tables()
    write_atomically(out, pack_tables(tables))
    differing = {name: int(np.count_nonzero(results != table(name))) for name, results in tables.items()}
    if not quiet:
        print(f"Wrote {printable(out)}")
        for name, count in differing.items():
            print(f"{name}: {count:,} of {len(tables[name]):,} entries differ from the shipped table")
    return int(any(differing.values())), {"file": str(out), "mismatches": differing}
