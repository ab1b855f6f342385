"""Safetensors files with FP8 in them, which the library's NumPy loader cannot read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0, Array, bits, find_format

MAX_FILE_BYTES = 16 << 30
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": BF16.dtype,
    "F8_E4M3": E4M3.dtype,
    "F8_E5M2": E5M2.dtype,
    "F8_E4M3FNUZ": E4M3FNUZ.dtype,
    "F8_E5M2FNUZ": E5M2FNUZ.dtype,
    "F8_E8M0": E8M0.dtype,
    "BOOL": np.dtype(bool),
    **{
        f"{kind}{width}": np.dtype(f"<{kind.lower()}{width // 8}")
        for kind in "IU"
        for width in (8, 16, 32, 64)
    },
    **{f"F{width}": np.dtype(f"<f{width // 8}") for width in (16, 32, 64)},
}


@dataclass(frozen=True)
class TensorFile:
    """A checked header. A tensor is read only when it is asked for."""

    path: Path
    metadata: Mapping[str, str]
    entries: Mapping[str, Any]
    data_start: int

    def read(self, name: str) -> Array:
        entry = self.entries[name]
        if entry["dtype"] not in _DTYPES:
            raise InputError(f"{name} has the type {entry['dtype']}; store it as U8, one code a byte")
        dtype, (begin, end) = _DTYPES[entry["dtype"]], entry["data_offsets"]
        try:
            return (
                np.fromfile(self.path, np.uint8, end - begin, offset=self.data_start + begin)
                .view(dtype)
                .reshape(entry["shape"])
            )
        except ValueError:
            raise InputError(
                f"{name} has the shape {entry['shape']!s:.60}, which no array can; write it again"
            ) from None


def open_tensors(path: Path) -> TensorFile:
    """Errors leave the path out, since callers put it in front."""
    try:
        if not path.is_file():
            raise InputError(
                "not a regular file; name a .safetensors file"
                if path.exists()
                else "no such file; check the path"
            )
        size = path.stat().st_size
        if size > MAX_FILE_BYTES:
            raise InputError(
                f"{size / 2**30:.1f} GiB is over the limit of {MAX_FILE_BYTES >> 30} GiB; capture fewer rows"
            )
        with path.open("rb") as file:
            start = file.read(64)
            header_bytes = _header_bytes(start, size)
            file.seek(8)
            header = file.read(header_bytes)
        with safetensors.safe_open(path, "numpy") as checked:
            metadata = checked.metadata() or {}
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from None
    except safetensors.SafetensorError as error:
        if "not fully covered" in str(error):
            raise InputError(_wrong_size(json.loads(header), size - 8 - header_bytes)) from None
        raise InputError(
            f"its header is damaged ({str(error).partition(': ')[2]:.120}); write it again"
        ) from None
    entries = json.loads(header)
    entries.pop("__metadata__", None)
    return TensorFile(path, metadata, entries, 8 + header_bytes)


def _header_bytes(start: bytes, size: int) -> int:
    if not size:
        raise InputError("the file is empty; write or copy it again")
    if start.startswith(b"version https://git-lfs"):
        raise InputError("this is a Git LFS pointer, not the file; run: git lfs pull")
    length = int.from_bytes(start[:8], "little")
    if size > 8 and (length > _MAX_HEADER_BYTES or not start[8:].lstrip().startswith(b"{")):
        raise InputError("not a safetensors file; save the tensors with zeroulp.capture")
    if 8 + length > size:
        raise InputError(f"truncated: it ends inside its header, after {size} bytes; write or copy it again")
    return length


def _wrong_size(header: dict[str, Any], data_bytes: int) -> str:
    wanted = max(
        (entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"), default=0
    )
    fault = "truncated" if data_bytes < wanted else "oversized"
    return f"{fault}: its tensors need {wanted} bytes, but it holds {data_bytes}; write or copy it again"


def serialise(tensors: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> bytes:
    """A file's bytes. Arrays are made row-major first, or the library would scramble them."""
    stored = {}
    for name, x in tensors.items():
        fmt = find_format(x.dtype)
        stored[name] = np.asarray(bits(x) if fmt and fmt.width_bits == 4 else x, order="C")
        if stored[name].dtype not in _DTYPES.values():
            raise InputError(f"{name} is {x.dtype}, which a capture cannot hold; view it as its true type")
    return safetensors.numpy.save(stored, dict(metadata) if metadata else None)
