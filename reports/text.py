"""Results in words, for the terminal, the page and failed assertions alike."""

from __future__ import annotations

import os
import shlex
import string
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # every command starts with this module, and msgspec is slow to import
    from zeroulp.conformance.results import (
        Cause,
        Comparison,
        Difference,
        FaultResult,
        Result,
        Status,
        Unexplained,
    )

_UNFINISHED: dict[Status, str] = {"stale": "stale", "not run": "not run", "error": "in error"}
_HEADLINES: dict[Status, tuple[str, str]] = {
    "broken": ("A kernel broke a rule", "stopped for a broken rule"),
    "wrong": ("Wrong", "wrong"),
    "differs": ("Bits differ", "with differing bits"),
    **{status: ("Not a pass", words) for status, words in _UNFINISHED.items()},
    "undecided": ("Cannot tell", "undecided"),
    "ran": ("No rule was broken", "run with no reference"),
    "right": ("Right", "right"),
    "exact": ("Exact", "exact"),
}
"""Where kernels were inspected, the worst first: the start of the headline, and the words after a count."""
_WITH_OUTPUTS = ("exact", "differs", "caught", "survived", "right", "wrong", "undecided", "broken", "ran")
_SOURCES = {
    "gpu": "{cases} ran live on {card}",
    "recorded": "{cases} replayed from recordings made on {card}",
    "simulated": "{cases} ran on the CPU, on {card}",
    "capture": "{cases} read from capture files, made on {card}",
}
_SOURCE_REMARKS = {
    "recorded": "; no kernel ran here for that.",
    "simulated": "; no GPU ran a kernel for that.",
}
_SPECIAL = {
    "unexpected_nan": "NaN where none is due",
    "missing_nan": "no NaN where one is due",
    "nan_bits": "NaN with other bits",
    "unexpected_infinity": "infinite where a finite value is due",
    "missing_infinity": "finite where infinity is due",
    "infinity_sign": "infinity of the wrong sign",
    "zero_sign": "zero of the wrong sign",
}
_WITHIN_ROUNDING = (
    "every output is within rounding of the exact result, so this is probably a kernel that we do not model; "
    "that is no pass, but zeroulp.verify can judge a kernel from its source"
)


def printable(text: object) -> str:
    """Users' text with control characters spelled out, so that it cannot steer a terminal or break XML."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def aligned(rows: Sequence[Sequence[str]], justify: Callable[[str, int], str] = str.ljust) -> list[str]:
    """The lines of a table, with each column as wide as its widest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(justify, row, widths)).rstrip() for row in rows]


def with_details(name: str, details: Sequence[str]) -> str:
    return f"{name} ({', '.join(details)})" if details else name


def with_params(name: str, params: Mapping[str, object]) -> str:
    return with_details(name, [f"{key}={value}" for key, value in params.items()])


def verdict(results: Sequence[Result]) -> str:
    statuses = Counter(result.status for result in results)
    elements, cases = sum(result.elements for result in results), count(len(results), "case")
    if statuses.keys() - {"exact", "differs", *_UNFINISHED}:
        found = [(lead, f"{statuses[x]} {words}") for x, (lead, words) in _HEADLINES.items() if statuses[x]]
        return f"{found[0][0]}: of {cases}, {', '.join(words for _, words in found)}"
    if statuses["exact"] == len(results):
        return f"Exact: 0 differing bits in {count(elements, 'element')} of {cases}"
    rest = [f"{statuses[status]} {words}" for status, words in _UNFINISHED.items() if statuses[status]]
    failed = [result for result in results if result.status == "differs"]
    if flawed := sum(not (result.message or result.mismatches) for result in failed):
        rest.insert(0, f"{flawed} with the right output but a defect")
    if stopped := sum(bool(result.message) for result in failed):
        rest.insert(0, f"{stopped} stopped for a broken rule")
    statuses["differs"] -= flawed + stopped
    if not statuses["differs"]:
        return f"Not a pass: of {cases}, {statuses['exact']} exact, {', '.join(rest)}"
    mismatches = sum(result.mismatches for result in results)
    head = f"Bits differ in {statuses['differs']} of {cases}: {mismatches:,} of {count(elements, 'element')}"
    return "; ".join([head, *rest])


def provenance(results: Sequence[Result | FaultResult]) -> list[str]:
    """Where the compared outputs came from: a sentence for each kind of source and card."""
    compared = [result for result in results if result.status in _WITH_OUTPUTS]
    sources = Counter((result.device, _card(result.device, result.origin)) for result in compared)
    remarks = dict(_SOURCE_REMARKS)  # each is said once
    return [
        _SOURCES[device].format(cases=count(number, "case"), card=printable(card)) + remarks.pop(device, ".")
        for (device, card), number in sources.items()
    ]


def _card(device: str, origin: Mapping[str, str]) -> str:
    """A simulated kernel that was stopped has no origin."""
    tools = [origin[key] for key in ("driver", "compiler", "library", "date") if key in origin]
    return with_details(
        origin.get("gpu", "a simulated GPU" if device == "simulated" else "an unnamed GPU"), tools
    )


def findings(result: Result) -> list[tuple[str, str]]:
    """The place and the causes, each as a label and a sentence. Without a proof, rounding comes first."""
    found = [("place", sentence) for sentence in result.place]
    if result.within_rounding is not None and not any(cause.proved for cause in result.causes):
        found.insert(
            0, ("rounding", _WITHIN_ROUNDING if result.within_rounding else _beyond(result.unexplained))
        )
    return found + [(_label(cause), cause.text) for cause in result.causes]


def _beyond(found: Unexplained | None) -> str:
    if found is None:
        return "no rounding explains some of the outputs"
    number = f"{found.count:,}" if found.is_complete else f"{found.count:,} or more"
    got = found.got if isinstance(found.got, str) else f"{found.got:.7g}"
    return (
        f"no rounding explains {number} of the outputs: out{found.index} is {got}, "
        f"but any order of this arithmetic gives {found.exact:.7g} ± {found.bound:.2g}"
    )


def _label(cause: Cause) -> str:
    if not cause.proved:
        return "hint"
    return "legal difference" if cause.legal else "cause"


def describe(result: Result, values: int | None = None) -> list[str]:
    """The lines that say what is wrong with a result, with at most so many of its differing values."""
    if result.inspection:
        lines = [*result.inspection.summary]
    else:
        lines = [result.message, *_findings(result)] if result.message else _mismatches(result, values)
    if result.command:
        lines.append(f"repeat: {result.command}")
    if result.capture:
        lines.append(f"saved in the report's folder: {result.capture}")
    return [printable(line) for line in lines]


def _findings(result: Result) -> list[str]:
    return [f"{label}: {sentence}" for label, sentence in findings(result)]


def mismatch_count(result: Result) -> str:
    model = with_params(str(result.model), result.params)
    if result.causes and not result.mismatches:
        return printable(f"the output equals {model}, but the kernel has a defect")
    return printable(f"{result.mismatches:,} of {count(result.elements, 'element')} differ from {model}")


def _mismatches(result: Result, values: int | None) -> list[str]:
    lines = [mismatch_count(result), *_findings(result)]
    for tensor in result.tensors:
        if tensor.mismatches > 1:
            distances = ", ".join(f"{label}: {n:,}" for label, n in tensor.ulp_histogram.items() if n)
            lines.append(f"{tensor.tensor}: {tensor.mismatches:,} differ; by ULPs, {distances}")
        if kinds := special_values(tensor):
            lines.append(f"{tensor.tensor}: {kinds}")
    return lines + [_difference(one) for one in result.first[:values]]


def _difference(one: Difference) -> str:
    line = f"{one.tensor}{one.index}: got {one.got} ({one.got_bits}), want {one.want} ({one.want_bits})"
    if one.ulps is not None:
        line += f", {count(one.ulps, 'ULP')} apart"
    return f"{line}; {one.where}" if one.where else line


def special_values(tensor: Comparison) -> str:
    counts = ((words, tensor.special.get(kind)) for kind, words in _SPECIAL.items())
    return "; ".join(f"{words}: {number:,}" for words, number in counts if number)


def shell_command(*words: object) -> str:
    """A line for a shell. Control characters are spelled out, in the $'…' form."""

    def quote(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        plain = (string.ascii_letters + string.digits + "/._-").encode()
        return "$'" + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in os.fsencode(word)) + "'"

    return " ".join(quote(str(word)) for word in words)
