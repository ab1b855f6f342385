"""Small changes to a kernel's text, in Triton or CUDA: an index, a mask, a constant, a sign or a barrier."""

import random
import re
from collections import defaultdict
from itertools import zip_longest
from typing import NamedTuple

_NAME = r"(?<![\w.])(?:{})\b(?!\s*(?:[-+*/]?=[^=]|[(.]|\+\+))"
_INDEX = _NAME.format("i|t|d|x|y|m|n|k|at|row|cols|column|lane|token|head|group|start|threadIdx.x|blockIdx.x")
_FACTOR = _NAME.format("eps|scale|rescale|rstd|mean|total|sum|top|sin|earlier|u|v|w")
_FLOAT = r"(?<![\w.])(\d+\.\d*(?:e-?\d+)?|\d+e-?\d+)(f?)"


def _floats(found):
    value, suffix = float(found[1]), found[2]
    return [f"{x!r}{suffix}" for x in ((value * 1.0001, value * 1.01) if value else (1e-4, 1.0))]


def _integers(found):
    """None that would make a loop endless, as a halving by 1 does."""
    n = int(found[0])
    return [str(n + 1), *([str(n - 1), str(n // 2)] if n > 4 else [])]


RULES = (
    ("index", _INDEX, lambda x: [f"({x[0]} + 1)", f"({x[0]} ^ 1)", f"({x[0]} - 1 * ({x[0]} == 3))"]),
    ("mask", r"(?<= )<(?= )", lambda x: ["<=", "< -1 +"]),
    ("mask", r"(?<= )>=(?= )", lambda x: [">", ">= -1 +"]),
    ("mask", r"(?<= )==(?= )", lambda x: ["== 1 +", "<= 1 +"]),
    ("mask", r", mask=[^=]*?< \w+(, other=0.0)?", lambda x: [""]),
    ("constant", _FLOAT, _floats),
    ("constant", r"(?<![\w.~])(?<!e-)\d+(?![\w.])", _integers),
    ("constant", r'-float\("inf"\)', lambda x: ["0.0", "-10.0", "-1e4"]),
    ("constant", _FACTOR, lambda x: [f"({x[0]} * 1.001)"]),
    ("constant", r"(?<=/ )[Nn]\b", lambda x: [f"({x[0]} - 1)"]),
    ("sign", r"(?<= )\+(?==? )", lambda x: ["-"]),
    ("sign", r"(?<= )-(?==? )", lambda x: ["+"]),
    ("sign", _FACTOR, lambda x: [f"(-{x[0]})"]),
    ("sign", r"(?:(?<=tl\.)|(?<=\bf))max", lambda x: ["min"]),
    ("barrier", r"__syncthreads\(\)", lambda x: ["", "__syncwarp()"]),
)


class Mutant(NamedTuple):
    kind: str
    line: str
    """The one that was changed."""
    text: str


def mutants(text, body, seed):
    """Of the stretch `body`, in a seeded order in which the kinds take turns."""
    by_kind = defaultdict(list)
    for kind, pattern, changes in RULES:
        for found in re.compile(pattern).finditer(text, *body):
            before, after = text[: found.start()], text[found.end() :]
            for new in changes(found):
                line = before.rpartition("\n")[2] + new + after.partition("\n")[0]
                by_kind[kind].append(Mutant(kind, line.strip(), before + new + after))
    for some in by_kind.values():
        random.Random(seed).shuffle(some)
    return [x for turn in zip_longest(*by_kind.values()) for x in turn if x]
