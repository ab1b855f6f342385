"""Which files make up each problem, among the files and folders that a user names."""

import errno
import mimetypes
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from zeroulp.conformance.dumps.dump import Dump
from zeroulp.conformance.dumps.ignored import Ignored
from zeroulp.conformance.dumps.readers.base import Contents
from zeroulp.conformance.dumps.readers.checkpoints import is_index, without_checkpoint_parts
from zeroulp.conformance.dumps.readers.kinds import SUFFIXES, read_file
from zeroulp.conformance.dumps.readers.raw import RAW_SUFFIXES, RawLayout
from zeroulp.conformance.dumps.tensor_names import REFERENCES
from zeroulp.conformance.dumps.values import holds_numbers, is_numbers
from zeroulp.conformance.results_file import read_results
from zeroulp.simulator.errors import InputError

_LOOK_BYTES = 1 << 16
Source = tuple[Path, ...]
"""One file of several tensors, a folder, or files of one tensor each."""


@dataclass(frozen=True)
class DumpLoader:
    mapped: Mapping[str, str] = field(default_factory=dict)
    raw: Mapping[str, RawLayout] = field(default_factory=dict)
    """By a file's name in lower case, with or without its suffix."""
    others: Sequence[Path] = ()
    """Files whose tensors join every problem."""
    ignored: Ignored = field(default_factory=Ignored)
    _refused: dict[Path, str] = field(default_factory=dict)

    def load(self, source: Source) -> Dump:
        """Errors leave out the path of a source that is one file or folder."""
        files = {}
        for path in self.files(source):
            try:
                files[path] = self._read(path)
            except InputError as error:
                raise InputError(str(error) if (path,) == source else f"{path}: {error}") from None
        return Dump.of(files, self.mapped, self.ignored, map(self._files_of, self.others))

    def files(self, source: Source) -> list[Path]:
        return _once(file for path in (*source, *self.others) for file in self._files_of(path))

    def find(self, paths: Iterable[Path], is_copy: Callable[[Path], bool]) -> tuple[list[Source], int]:
        """The problems named, and those at any depth in the folders named.

        A folder's copies are left out, unless it holds nothing else. It also gives their number.
        """
        paths = [path for path in paths if not self.ignored.covers(path)]
        if not paths:
            raise InputError("--ignore leaves out all that was named, so there is nothing to compare")
        found, copies = list[Path](), set[str]()
        lone = [path for path in paths if not os.path.isdir(path) and self._is_lone(path)]
        for path in paths:
            if os.path.isdir(path):
                if not (inside := self._walk(path)):
                    raise InputError(
                        f"{path}: no file of tensors is in this folder, so there is nothing to compare"
                    )
                own = [source for source in inside if not is_copy(source)] or inside
                found += own
                copies.update(os.path.realpath(source) for source in {*inside} - {*own})
            elif path not in lone:
                found.append(path)
        sources = [(path, *lone) for path in _once(found)] or [tuple(lone)]
        return sources, len(copies - {*map(os.path.realpath, found)})

    def _files_of(self, path: Path) -> list[Path]:
        """A folder stands for its files of one tensor each, or if it has none, for its other ones."""
        if self.ignored.covers(path):
            return []
        if not os.path.isdir(path):
            return [path]
        inside = self._inside(path, path)
        if files := [*filter(self._is_lone, inside)] or [*filter(self._is_of_known_kind, inside)]:
            return files
        raise InputError(f"no file of tensors is in the folder {path}; they end in {' '.join(SUFFIXES)}")

    def _walk(self, top: Path) -> list[Path]:
        shared, found = {*map(os.path.realpath, self.others)}, []
        for folder in _folders_under(top, lambda x: os.path.realpath(x) in shared or self.ignored.covers(x)):
            inside = [path for path in self._inside(folder, top) if os.path.realpath(path) not in shared]
            lone = {*filter(self._is_lone, inside)}
            found += [path for path in inside if path not in lone]
            if any(path.stem.lower() not in REFERENCES for path in lone):
                found.append(folder)
        return sorted(found)

    def _inside(self, folder: Path, top: Path) -> list[Path]:
        """The files that hold tensors, or could."""
        paths = [
            path for path in without_checkpoint_parts(_files_in(folder)) if not self.ignored.covers(path)
        ]
        known = {*filter(self._is_of_known_kind, paths)}
        stems, has_lone = {path.stem for path in known}, any(map(self._is_lone, known))
        return [
            path
            for path in paths
            if path in known
            or (_could_hold_tensors(path, top, has_lone or path.stem in stems) and not _is_results(path))
        ]

    def _is_of_known_kind(self, path: Path) -> bool:
        return path.suffix.lower() in SUFFIXES or bool(self._layout(path)) or is_index(path)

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


def _is_results(path: Path) -> bool:
    try:
        return path.suffix == ".json" and bool(read_results(path))
    except InputError:
        return False


def _once(paths: Iterable[Path]) -> list[Path]:
    first_names: dict[str, Path] = {}
    for path in paths:
        first_names.setdefault(os.path.realpath(path), path)
    return list(first_names.values())


def _folders_under(top: Path, is_left_out: Callable[[Path], bool]) -> Iterator[Path]:
    """Each folder once, through links too, but for one that leads back up."""
    seen = set[Path]()
    for folder, children, _ in os.walk(top, onerror=_refuse, followlinks=True):
        real = Path(folder).resolve()
        if real in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = [
            name
            for name in sorted(children)
            if not (real.is_relative_to(Path(folder, name).resolve()) or is_left_out(Path(folder, name)))
        ]
        yield Path(folder)


def _files_in(folder: Path) -> list[Path]:
    """Without macOS's side files, and links that lead only to each other."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        _refuse(error)
    return [x for x in paths if not (x.name.startswith("._") or os.path.isdir(x) or _is_circular(x))]


def _could_hold_tensors(path: Path, top: Path, describes_a_dump: bool) -> bool:
    """For a file whose suffix tells nothing. Only prose, pictures and tools' hidden files could not.

    Where it `describes_a_dump`, JSON with any number in it counts. Elsewhere it takes a list of numbers.
    """
    hidden = any(part.startswith(".") or part == "__pycache__" for part in path.relative_to(top).parts)
    if hidden or (mimetypes.guess_type(path.name)[0] or "").startswith(("image/", "application/pdf")):
        return False
    try:
        if not path.is_file():
            return True
        with path.open("rb") as file:
            start = file.read(_LOOK_BYTES)
    except OSError:
        return True
    if re.search(rb"[\0-\6\x0e-\x1a]", start):
        return True
    text = start.decode(errors="replace")
    if "\ufffd" in text[:-3] and path.suffix.lower() not in (".txt", ".md", ".log"):
        return True
    if text.lstrip().startswith(("{", "[")) and path.suffix.lower() == ".json":
        return holds_numbers(text) if describes_a_dump else bool(re.search(r"\[\s*\[\s*-?\d", text))
    lines = text.splitlines()
    return is_numbers(" ".join(lines[1:-1] or lines))  # a table may have a heading, and be cut short here


def _is_circular(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def _refuse(error: OSError) -> NoReturn:
    raise InputError(f"{error.filename}: cannot be read: {error.strerror}") from None
