"""Which reader a file needs."""

from functools import partial
from pathlib import Path

from zeroulp.conformance.dumps.readers import numpy_files, torch_files
from zeroulp.conformance.dumps.readers.archives import Archive
from zeroulp.conformance.dumps.readers.base import Contents, first_bytes
from zeroulp.conformance.dumps.readers.checkpoints import is_index, read_index
from zeroulp.conformance.dumps.readers.raw import RAW_SUFFIXES, RawLayout, read_raw
from zeroulp.conformance.dumps.readers.tensor_files import open_tensors
from zeroulp.simulator.errors import InputError

_PICKLE_SUFFIXES = (".pkl", ".pickle")
_PICKLE_MAGIC = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))  # 0 and 1 have none
SUFFIXES = (".safetensors", ".npz", ".npy", ".pt", ".pth", *_PICKLE_SUFFIXES, *RAW_SUFFIXES)


def read_file(path: Path, layout: RawLayout | None = None) -> Contents:
    return read_index(path, _read_one) if is_index(path) else _read_one(path, layout)


def _read_one(path: Path, layout: RawLayout | None = None) -> Contents:
    suffix = path.suffix.lower()
    if layout or (suffix in RAW_SUFFIXES and path.is_file() and not path.stat().st_size):
        return read_raw(path, layout)
    start = first_bytes(path)
    if start.startswith(numpy_files.NPY_MAGIC):
        return numpy_files.read_npy(path)
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        archive = Archive(path)
        pickle_name = torch_files.pickle_member(archive)
        return torch_files.read_zip(archive, pickle_name) if pickle_name else numpy_files.read_npz(archive)
    if torch_files.OLD_MAGIC in start[:24]:
        return torch_files.read_old(path)
    if suffix in RAW_SUFFIXES and not start[8:].startswith(b'{"'):
        return read_raw(path, None)
    is_safetensors = start[4:].startswith(b"\0\0\0\0{")
    if not is_safetensors and (
        suffix in _PICKLE_SUFFIXES or (start.startswith(_PICKLE_MAGIC) and suffix != ".safetensors")
    ):
        return torch_files.read_plain(path)
    if suffix in SUFFIXES[1:] and not is_safetensors:
        writer = {".npy": "np.save", ".npz": "np.savez"}.get(suffix, "torch.save")
        raise InputError(f"not a {suffix} file, and no code from it is run; write it with {writer}")
    file = open_tensors(path)
    return Contents({name: partial(file.read, name) for name in file.entries}, file.metadata)
