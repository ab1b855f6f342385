"""What a search finds, and how its ties are put in words."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from zeroulp.simulator.models.registry import get_model

_FITS_SHOWN, _VALUES_SHOWN = 8, 8
_SHOWN_OF_MANY = 3
"""Of more ties than can be listed, examples say less than the parameters in which they differ."""


@dataclass(frozen=True)
class Fit:
    """A model and parameters that give every bit of a kernel's output."""

    model: str
    params: dict[str, Any]
    recipe: int
    """Fits with the same number are the same arithmetic under other names, which no input tells apart."""

    def __str__(self) -> str:
        return " ".join([self.model, *(f"{name}={spell(value)}" for name, value in self.params.items())])


class Fits(list[Fit]):
    """The simplest first. It prints as a summary."""

    def __init__(
        self,
        fits: Iterable[Fit] = (),
        searched: Iterable[str] = (),
        notes: Iterable[str] = (),
        untested: int = 0,
    ) -> None:
        super().__init__(fits)
        self.searched, self.notes = list(searched), list(notes)
        self.untested = untested
        """Recipes that were neither ruled out nor listed, since so many simpler ones fit."""

    @property
    def recipes(self) -> int:
        return len({fit.recipe for fit in self})

    def __str__(self) -> str:
        if not self:
            searched = ["Searched:", *(f"  {line}" for line in self.searched)] if self.searched else []
            return "\n".join(["No fit.", *searched, *self.notes])
        firsts = list({fit.recipe: fit for fit in reversed(self)}.values())
        firsts.sort(key=lambda fit: fit.recipe)
        tie = self.recipes > 1
        lines = [
            f"{self.recipes:,} recipes tie: each gives every bit." if tie else "1 recipe gives every bit."
        ]
        are_many = len(firsts) > _FITS_SHOWN
        lines += [f"  {first}" for first in firsts[: _SHOWN_OF_MANY if are_many else None]]
        if are_many:
            lines.append(f"  and {len(firsts) - _SHOWN_OF_MANY:,} more")
        if tie:
            lines += ["They differ in:", *(f"  {line}" for line in _differences(firsts))]
        if not are_many and (aliases := _aliases([fit for fit in self if fit.recipe == 0])):
            lines.append(f"{'The first' if tie else 'It'} is the same arithmetic as:")
            lines += [f"  {line}" for line in aliases]
        if self.untested:
            lines.append(f"{self.untested:,} further recipes are neither ruled out nor proved.")
        return "\n".join([*lines, *self.notes])

    __repr__ = __str__


def spell(value: Any) -> str:
    """As `--set` reads it."""
    return (
        "none" if value is None else value if isinstance(value, str) else json.dumps(value).replace(" ", "")
    )


def _differences(fits: Sequence[Fit]) -> list[str]:
    models = list(dict.fromkeys(fit.model for fit in fits))
    lines = [f"model: {', '.join(models)}"] if len(models) > 1 else []
    for name in dict.fromkeys(name for fit in fits for name in fit.params):
        rules = [(fit, get_model(fit.model).parameters.get(name)) for fit in fits]
        values = list(dict.fromkeys(spell(fit.params.get(name, rule.default)) for fit, rule in rules if rule))
        if len(values) > _VALUES_SHOWN:
            lines.append(f"{name}: {len(values):,} values ({', '.join(values[:_VALUES_SHOWN])}, ...)")
        elif len(values) > 1:
            lines.append(f"{name}: {', '.join(values)}")
    return lines


def _aliases(same: Sequence[Fit]) -> list[str]:
    """Other architectures on one line, and then the other spellings on the first one's."""
    arch = same[0].params.get("arch")
    others = dict.fromkeys(fit.params.get("arch") for fit in same if fit.params.get("arch") != arch)
    lines = [f"arch={', '.join(map(str, others))}"] if others else []
    return lines + [str(fit) for fit in same[1:] if fit.params.get("arch") == arch][:_FITS_SHOWN]
