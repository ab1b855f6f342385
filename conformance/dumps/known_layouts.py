"""The square `b` of each hard case that was handed out, so that nobody is asked for its layout.

They are known by their bits, which survive a copy to any library and change with a transposition.
"""

import hashlib

from zeroulp.simulator.formats import Array, bits

_DIGESTS: set[bytes] = set()


def remember_nk(b: Array) -> None:
    if b.shape[-1] == b.shape[-2]:
        _DIGESTS.add(_digest(b))


def is_known_nk(b: Array) -> bool:
    return bool(_DIGESTS) and _digest(b) in _DIGESTS


def _digest(b: Array) -> bytes:
    return hashlib.sha256(bits(b).tobytes()).digest()
