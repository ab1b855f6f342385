"""Safetensors files with FP8 in them, which the library's NumPy loader cannot read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from zeroulp.conformance.dumps.readers.base import checked_bytes, first_bytes, opened, read_exactly
from zeroulp.conformance.files import replacing
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import (
    BF16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    E8M0,
    Array,
    bits,
    find_format,
    unpack_fp6,
    unpack_nibbles,
)
from zeroulp.simulator.models.codes import E2M1_PAIR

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
_PACKED = {"F4": E2M1, "F6_E2M3": E2M3, "F6_E3M2": E3M2}


@dataclass(frozen=True)
class TensorFile:
    """A checked header. A tensor is read only when it is asked for."""

    path: Path
    metadata: Mapping[str, str]
    entries: Mapping[str, Any]
    data_start: int

    def read(self, name: str) -> Array:
        kind, shape, (begin, end) = (self.entries[name][key] for key in ("dtype", "shape", "data_offsets"))
        if (dtype := _PACKED[kind].dtype if kind in _PACKED else _DTYPES.get(kind)) is None:
            raise InputError(f"its type {kind} is not supported; store it as U8, one code a byte")
        checked_bytes(shape, dtype)
        with opened(self.path) as file:
            file.seek(self.data_start + begin)
            data = read_exactly(file, end - begin)
        if kind not in _PACKED:
            return data.view(dtype).reshape(shape)
        if _PACKED[kind].width_bits == 6:
            return unpack_fp6(data, _PACKED[kind]).reshape(shape)
        if shape[-1] % 2:  # the shape counts nibbles, and these rows do not end with a byte
            return unpack_nibbles(data, E2M1, "low_first").reshape(shape)
        return data.view(E2M1_PAIR).reshape(*shape[:-1], shape[-1] // 2)


def open_tensors(path: Path) -> TensorFile:
    """Errors leave the path out, since callers put it in front."""
    start = first_bytes(path)
    try:
        with opened(path) as file:
            size = path.stat().st_size
            header_bytes = _header_bytes(start, size)
            file.seek(8)
            header = file.read(header_bytes)
            with safetensors.safe_open(path, "numpy") as checked:
                metadata = checked.metadata() or {}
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
    length = int.from_bytes(start[:8], "little")
    if size > 8 and (length > _MAX_HEADER_BYTES or not start[8:].lstrip().startswith(b"{")):
        raise InputError(
            "not a safetensors file, nor .npy, .npz or .pt; if it holds bare elements, describe it with --raw"
        )
    if 8 + length > size:
        raise InputError(f"truncated: it ends inside its header, after {size} bytes; write or copy it again")
    return length


def _wrong_size(header: dict[str, Any], data_bytes: int) -> str:
    wanted = max(
        (entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"), default=0
    )
    fault = "truncated" if data_bytes < wanted else "oversized"
    return f"{fault}: its tensors need {wanted} bytes, but it holds {data_bytes}; write or copy it again"


def write_tensors(
    path: Path, tensors: Mapping[str, Array], metadata: Mapping[str, str] | None = None
) -> None:
    """Write a file atomically, straight from the arrays' memory."""
    stored = _storable(tensors)
    with replacing(path) as partial:
        try:
            safetensors.numpy.save_file(stored, partial, dict(metadata) if metadata else None)
        except safetensors.SafetensorError as error:
            raise InputError(f"cannot write {path}: {error}; choose another place") from None


def serialise(tensors: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> bytes:
    """A small file's bytes. The library makes two copies, and aborts the process if they do not fit."""
    return safetensors.numpy.save(_storable(tensors), dict(metadata) if metadata else None)


def _storable(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Arrays are made row-major, or the library would scramble them."""
    stored = {}
    for name, x in tensors.items():
        fmt = find_format(x.dtype)
        stored[name] = np.asarray(bits(x) if fmt and fmt.width_bits < 8 else x, order="C")
        if stored[name].dtype not in _DTYPES.values():
            raise InputError(f"{name} is {x.dtype}, which a capture cannot hold; view it as its true type")
    return stored
