"""What is tried on a user's model: a rounding skipped, cut or added, and an operation fused or not."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from zeroulp.conformance.diagnosis.kinds import LEGAL, Kind
from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay
from zeroulp.conformance.families.family import Family
from zeroulp.conformance.families.own.edits import Openings
from zeroulp.conformance.families.own.subject import Rerunning
from zeroulp.simulator.watched import Site

_MOST_SECONDS = 30
"""For screening every edit. A proof needs all its rivals tried, so past this none is."""
_ORDINALS = ("first", "second", "third")


def _edited(field: str, more: tuple[Any, ...], r: Replay) -> Replay:
    return r.set(**{field: getattr(r.steps, field) + more})


def _edit(kind: Kind, text: str, field: str, *edits: Any) -> Hypothesis:
    return Hypothesis(kind, text, partial(_edited, field, edits))


def _place(site: Site) -> str:
    return f"{Path(site.file).name}:{site.line}"


def _named(site: Site) -> str:
    return f"the {site.op} at {_place(site)}"


def _fusions(found: Openings) -> Iterator[Hypothesis]:
    for fusion in found.fusions:
        yield _edit(LEGAL, f"{_named(fusion.product)} is fused with {_named(fusion.sum)}", "fused", fusion)
    if len(found.fusions) > 1:
        yield _edit(LEGAL, "every mul is fused with the add that takes it", "fused", *found.fusions)
    for site in found.fmas:
        yield _edit(LEGAL, f"{_named(site)} is not fused", "unfused", site)
    if len(found.fmas) > 1:
        yield _edit(LEGAL, "no fma is fused", "unfused", *found.fmas)


def _roundings(found: Openings) -> Iterator[Hypothesis]:
    for site, name in found.roundings.items():
        rounding = f"the rounding to {name} at {_place(site)}"
        yield _edit("rounding", f"{rounding} is skipped", "skipped", site)
        yield _edit("rounding", f"{rounding} truncates toward zero", "truncated", site)
    for narrowing in sorted(found.narrowings, key=lambda x: x.operand is not None):
        what = "result" if narrowing.operand is None else f"{_ORDINALS[narrowing.operand]} argument"
        text = f"the {what} of {_named(narrowing.site)} is rounded to {narrowing.format}"
        yield _edit("double_rounding", text, "narrowed", narrowing)


def _hypotheses(subject: Rerunning) -> list[Hypothesis]:
    found, seconds = subject.survey
    edits = [*_fusions(found), *_roundings(found)]
    return edits if len(edits) * seconds < _MOST_SECONDS else []


OWN = Family(Rerunning, _hypotheses)
