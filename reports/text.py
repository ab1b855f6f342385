"""Results in words, for the terminal, the page and failed assertions alike."""

import os
import shlex
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

Entry = Mapping[str, Any]
"""One result, as results.json holds it."""

_UNFINISHED = {"stale": "stale", "not run": "not run", "error": "in error"}
_SPECIAL = {
    "unexpected_nan": "NaN where none is due",
    "missing_nan": "no NaN where one is due",
    "nan_bits": "NaN with other bits",
    "unexpected_infinity": "infinite where a finite value is due",
    "missing_infinity": "finite where infinity is due",
    "infinity_sign": "infinity of the wrong sign",
    "zero_sign": "zero of the wrong sign",
}


def printable(text: object) -> str:
    """Users' text with control characters spelled out, so that it cannot steer a terminal or break XML."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def verdict(results: Sequence[Entry]) -> str:
    statuses = Counter(result["status"] for result in results)
    elements, cases = sum(result["elements"] for result in results), count(len(results), "case")
    if statuses["exact"] == len(results):
        return f"Exact: 0 differing bits in {count(elements, 'element')} of {cases}"
    rest = [f"{statuses[status]} {words}" for status, words in _UNFINISHED.items() if statuses[status]]
    if not statuses["differs"]:
        return f"Not a pass: of {cases}, {statuses['exact']} exact, {', '.join(rest)}"
    mismatches = sum(result["mismatches"] for result in results)
    head = f"Bits differ in {statuses['differs']} of {cases}: {mismatches:,} of {count(elements, 'element')}"
    return "; ".join([head, *rest])


def provenance(results: Sequence[Entry]) -> list[str]:
    """Where the compared outputs came from: a sentence for each kind of source and card."""
    sources: Counter[tuple[str, str]] = Counter()
    for result in results:
        if result["status"] in ("exact", "differs"):
            origin = result["origin"]
            tools = ", ".join(
                origin[key] for key in ("driver", "compiler", "library", "date") if key in origin
            )
            sources[
                result["device"], origin.get("gpu", "an unnamed GPU") + (f" ({tools})" if tools else "")
            ] += 1
    sentences = {
        "gpu": "{cases} ran live on {card}.",
        "recorded": "{cases} replayed from recordings made on {card}; no kernel ran here for that.",
        "capture": "{cases} read from capture files, made on {card}.",
    }
    return [
        sentences[device].format(cases=count(number, "case"), card=printable(card))
        for (device, card), number in sources.items()
    ]


def findings(result: Entry) -> list[tuple[str, str]]:
    """The place and the causes, each as a label and a sentence."""

    def label(cause: Entry) -> str:
        return "hint" if not cause["proved"] else "legal difference" if cause["legal"] else "cause"

    places = [("place", sentence) for sentence in result["place"]]
    return places + [(label(cause), cause["text"]) for cause in result["causes"]]


def describe(result: Entry, values: int | None = None) -> list[str]:
    """The lines that say what is wrong with a result, with at most so many of its differing values."""
    if result["message"]:
        return [printable(line) for line in (result["message"], *_repeat(result))]
    params = ", ".join(f"{name}={value}" for name, value in result["params"].items())
    lines = [
        f"{result['mismatches']:,} of {count(result['elements'], 'element')} differ from "
        f"{result['model']}{f' ({params})' if params else ''}",
        *(f"{label}: {sentence}" for label, sentence in findings(result)),
    ]
    for tensor in result["tensors"]:
        if tensor["mismatches"] > 1:
            distances = ", ".join(f"{label}: {n:,}" for label, n in tensor["ulp_histogram"].items() if n)
            lines.append(f"{tensor['tensor']}: {tensor['mismatches']:,} differ; by ULPs, {distances}")
        if kinds := special_values(tensor):
            lines.append(f"{tensor['tensor']}: {kinds}")
    for first in result["first"][:values]:
        distance = "" if first["ulps"] is None else f", {count(first['ulps'], 'ULP')} apart"
        lines.append(
            f"{first['tensor']}{first['index']}: got {first['got']} ({first['got_bits']}), "
            f"want {first['want']} ({first['want_bits']}){distance}"
            + (f"; {first['where']}" if first["where"] else "")
        )
    return [printable(line) for line in lines + _repeat(result)]


def _repeat(result: Entry) -> list[str]:
    labelled = {"repeat": result["command"], "saved in the report's folder": result["capture"]}
    return [f"{label}: {value}" for label, value in labelled.items() if value]


def special_values(tensor: Entry) -> str:
    counts = ((words, tensor["special"].get(kind)) for kind, words in _SPECIAL.items())
    return "; ".join(f"{words}: {number:,}" for words, number in counts if number)


def shell_command(*words: object) -> str:
    """A line for a shell. Control characters are spelled out, in the $'…' form."""

    def quote(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        plain = (string.ascii_letters + string.digits + "/._-").encode()
        return "$'" + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in os.fsencode(word)) + "'"

    return " ".join(quote(str(word)) for word in words)
