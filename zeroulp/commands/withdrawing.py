"""Commands that take down their earlier report first, since even their arguments may be wrong."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from zeroulp.reports.ownership import Marks, withdraw


def withdrawing(marks: Marks, folder: Callable[[], Path | None] = lambda: None) -> type[TyperCommand]:
    """The class for a command that writes these files into the folder of its `--out`.

    `folder` gives the default where that option has none.
    """

    class Command(TyperCommand):
        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            lenient = self.context_class(self, resilient_parsing=True, ignore_unknown_options=True)
            lenient.allow_interspersed_args = ctx.allow_interspersed_args  # a script has options of its own
            given = self.make_parser(lenient).parse_args([*args])[0]
            out = given.get("out", next(option.default for option in self.params if option.name == "out"))
            out = folder() if out is None else out
            if isinstance(out, str | Path) and "--help" not in args:
                withdraw(Path(out), marks)
            return super().parse_args(ctx, args)

    return Command
