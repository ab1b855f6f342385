"""Which files make up each problem, among the files and folders that a user names."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from zeroulp.conformance.dumps import Dump
from zeroulp.conformance.readers.base import Contents
from zeroulp.conformance.readers.checkpoints import is_index, without_checkpoint_parts
from zeroulp.conformance.readers.kinds import SUFFIXES, read_file
from zeroulp.conformance.readers.raw import RAW_SUFFIXES, RawLayout
from zeroulp.conformance.tensor_names import could_name, last_part
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.models import all_models

Source = tuple[Path, ...]
"""One file of several tensors, a folder, or files of one tensor each."""


@dataclass(frozen=True)
class Opener:
    mapped: Mapping[str, str] = field(default_factory=dict)
    raw: Mapping[str, RawLayout] = field(default_factory=dict)
    """By a file's name in lower case, with or without its suffix."""
    others: Sequence[Path] = ()
    """Files whose tensors join every problem."""
    _refused: dict[Path, str] = field(default_factory=dict)

    def open(self, source: Source) -> Dump:
        """Errors leave out the path of a source that is one file or folder."""
        files = {}
        for path in self.files(source):
            try:
                files[path] = self._read(path)
            except InputError as error:
                raise InputError(str(error) if (path,) == source else f"{path}: {error}") from None
        return Dump.of(files, self.mapped)

    def files(self, source: Source) -> list[Path]:
        """A folder stands for its files of one tensor each, or if it has none, for its other ones."""
        found = []
        for path in (*source, *self.others):
            if not os.path.isdir(path):
                found.append(path)
            elif inside := self._inside(path):
                found += [*filter(self._is_lone, inside)] or inside
            else:
                raise InputError(
                    f"no file of tensors is in the folder {path}; they end in {' '.join(SUFFIXES)}"
                )
        return _once(found)

    def find(
        self, paths: Iterable[Path], is_copy: Callable[[Path], bool]
    ) -> tuple[list[Source], int, list[Path]]:
        """The problems named, and those at any depth in the folders named.

        A folder's copies and strangers are left out, unless it holds nothing else. It also gives the number
        of copies, and the strangers: files other than safetensors in which no name means anything to us.
        """
        paths, found, copies, strangers = list(paths), list[Path](), set[str](), list[Path]()
        lone = [path for path in paths if not os.path.isdir(path) and self._is_lone(path)]
        for path in paths:
            if os.path.isdir(path):
                if not (inside := self._walk(path)):
                    raise InputError(
                        f"{path}: no file of tensors is in this folder, so there is nothing to compare"
                    )
                own = [source for source in inside if not is_copy(source)] or inside
                kept = [source for source in own if not self._is_stranger(source)] or own
                found += kept
                copies.update(os.path.realpath(source) for source in {*inside} - {*own})
                strangers += sorted({*own} - {*kept})
            elif path not in lone:
                found.append(path)
        sources = [(path, *lone) for path in _once(found)] or [tuple(lone)]
        return sources, len(copies - {*map(os.path.realpath, found)}), strangers

    def _walk(self, top: Path) -> list[Path]:
        shared, found = {*map(os.path.realpath, self.others)}, []
        for folder, _, _ in os.walk(top, onerror=_refuse, followlinks=True):
            inside = [path for path in self._inside(Path(folder)) if os.path.realpath(path) not in shared]
            several = [path for path in inside if not self._is_lone(path)]
            found += several + [Path(folder)] * (len(several) < len(inside))
        return sorted(found)

    def _inside(self, folder: Path) -> list[Path]:
        try:
            paths = without_checkpoint_parts(sorted(folder.iterdir()))
        except OSError as error:
            _refuse(error)
        wanted = (
            path for path in paths if path.suffix.lower() in SUFFIXES or self._layout(path) or is_index(path)
        )
        return [
            path for path in wanted if not (path.name.startswith("._") or os.path.isdir(path))
        ]  # macOS's side files

    def _layout(self, path: Path) -> RawLayout | None:
        if layout := self.raw.get(path.name.lower()):
            return layout
        stem = path.stem.lower()
        names = [stem, *(own for own, name in self.mapped.items() if name.lower() == stem)]
        described = (self.raw[name] for name in names if name in self.raw)
        return next(described, None) if path.suffix.lower() in RAW_SUFFIXES else None

    def _read(self, path: Path) -> Contents:
        """A refusal is kept, since sorting files out reads them too, and a hostile one may be slow."""
        if path not in self._refused:
            try:
                return read_file(path, self._layout(path))
            except InputError as error:
                self._refused[path] = str(error)
        raise InputError(self._refused[path])

    def _is_lone(self, path: Path) -> bool:
        if path.suffix.lower() in (".safetensors", ".npz") and not self._layout(path):
            return False
        try:
            return self._read(path).lone
        except InputError:
            return path.suffix.lower() == ".npy"

    def _is_stranger(self, path: Path) -> bool:
        if path.suffix.lower() == ".safetensors":
            return False
        try:
            folder = os.path.isdir(path)
            names = (
                [file.stem for file in self._inside(path) if self._is_lone(file)]
                if folder
                else self._read(path).entries
            )
        except InputError:
            return False
        ours = {name for model in all_models().values() for name in (*model.inputs, *model.all_outputs)}
        return not {*map(last_part, names)} & (could_name(ours) | {*map(last_part, self.mapped.values())})


def _refuse(error: OSError) -> NoReturn:
    raise InputError(f"{error.filename}: cannot be read: {error.strerror}") from None


def _once(paths: Iterable[Path]) -> list[Path]:
    first_names: dict[str, Path] = {}
    for path in paths:
        first_names.setdefault(os.path.realpath(path), path)
    return list(first_names.values())
