"""The instructions by which a warp reaches shared memory, under the names that people give them."""

import re
from dataclasses import dataclass

from zeroulp.simulator.errors import InputError

LANES = 32


@dataclass(frozen=True)
class Access:
    name: str
    lanes: int
    """How many give an address."""
    width_bytes: int
    """At each address."""
    may_pair: bool = False
    """Whether lanes that share their addresses in pairs are served in phases twice as large."""
    moves_matrices: bool = False


_PLAIN = [
    Access(f"{verb}{width}", LANES, width, may_pair=verb == "ld" and width > 4)
    for verb in ("ld", "st")
    for width in (1, 2, 4, 8, 16)
]
_OF_MATRICES = [
    Access(f"{verb}matrix.x{count}{suffix}", 8 * count, 16, moves_matrices=True)
    for verb in ("ld", "st")
    for count in (1, 2, 4)
    for suffix in ("", ".trans")
]
ACCESSES = {access.name: access for access in (*_PLAIN, *_OF_MATRICES)}

_SILENT = re.compile(r"\.(sync|aligned|volatile|m8n8|shared(::cta)?)\b")
_PTX = re.compile(r"(ld|st)(?:\.v([24]))?\.[bsuf](8|16|32|64|128)")
_PTX_MATRIX = re.compile(r"((?:ld|st)matrix)(\.trans)?(\.x\d)(\.trans)?(?:\.b16)?")


def find_access(name: object) -> Access:
    """By our name, such as `st16`, or by PTX's, such as `st.shared.v4.b32`."""
    text = _SILENT.sub("", name.strip().lower()) if isinstance(name, str) else ""
    if match := _PTX.fullmatch(text):
        text = f"{match[1]}{int(match[2] or 1) * int(match[3]) // 8}"
    elif match := _PTX_MATRIX.fullmatch(text):
        text = match[1] + match[3] + (match[2] or match[4] or "")
    if text not in ACCESSES:
        raise InputError(
            f"access is {name!r:.60}; use ld or st with 1, 2, 4, 8 or 16 bytes, such as st16, "
            "or ldmatrix or stmatrix with .x1, .x2 or .x4 and perhaps .trans"
        )
    return ACCESSES[text]
