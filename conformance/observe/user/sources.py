"""The files that decide a user's kernel's bits, as far as its code shows them. Nothing is imported."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from zeroulp.conformance.observe.digests import cuda_form
from zeroulp.conformance.observe.user.files import (
    BINARY_SUFFIXES,
    C_SUFFIXES,
    FRAMEWORKS,
    SOURCE_SUFFIXES,
    Project,
    is_library_header,
    is_test_file,
    module_file,
)
from zeroulp.conformance.observe.user.python import (
    Import,
    Statement,
    code_digest,
    is_test,
    needed_for,
    read_source,
    statements,
)

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\b[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>|(\w+))', re.MULTILINE)
_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_FILE_NAME = re.compile(r"[\w./+*-]{0,200}\.\w+")
_PYTORCHS_OPERATORS = {"aten", "prims", "quantized", "higher_order", "inductor"}


@dataclass(frozen=True)
class Part:
    """What counts of a file: all but its tests other than `names`, or only what `names` need."""

    whole: bool = True
    names: frozenset[str] = frozenset()

    def chosen(self, filename: str, content: bytes) -> Iterable[Statement]:
        if self.whole:
            return [x for x in statements(content) if not is_test(x.node) or x.defines & self.names]
        return needed_for(content, self.names, effects=filename != "conftest.py")

    def digest(self, path: Path) -> str:
        return _digest(self, path.name, read_source(path))


@lru_cache(4096)
def _digest(part: Part, filename: str, content: bytes) -> str:
    """Comments and layout do not count in Python and C."""
    if filename.endswith(".py"):
        return code_digest(x.node for x in part.chosen(filename, content))
    if filename.endswith(C_SUFFIXES):
        content = cuda_form(content.decode("latin-1").replace("\r\n", "\n")).encode()
    return hashlib.sha256(content).hexdigest()


NO_CODE = code_digest([])


class Sources:
    """A growing set of files: add what the kernel is known to use, then `follow` where that leads.

    A module that the kernel's code imports counts whole. Of a test's file, and of a module that is only
    imported on the way, such as a package above the kernel, those statements count that the kernel needs or
    that have an effect.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        self.whole: set[Path] = set()
        self.partial: dict[Path, frozenset[str]] = {}
        self.others: set[Path] = set()
        """The files that are not Python."""
        self.binaries: set[Path] = set()
        self.words = {"__getattr__"}
        """The names that the kernel's code refers to."""
        self.include_folders: set[Path] = set()
        self.unknown: set[str] = set()
        """Why there may be more files."""
        self._followed: set[tuple[Path, Import, frozenset[str]]] = set()
        self._scanned: set[Path] = set()

    def add(self, path: Path, names: Iterable[str] = (), *, whole: bool = True) -> None:
        names = frozenset(names)
        if path.suffix in BINARY_SUFFIXES or ".so" in path.suffixes:
            self.binaries.add(path)
        elif path.suffix != ".py":
            self.others.add(path)
        else:
            if path not in self.whole and path not in self.partial:
                self.partial[path] = frozenset()
                self.project.add_checkout_of(path)
                for folder in path.parents[: 2 if path.stem == "__init__" else 1]:
                    if (folder / "__init__.py").is_file() and not is_test_file(path):
                        self.add(folder / "__init__.py", whole=False)
            if whole:
                self.whole.add(path)
                self.words |= names
            self.partial[path] |= names

    def add_every_definition(self, path: Path) -> None:
        self.add(path, set().union(*(x.defines for x in statements(read_source(path)))))

    def parts(self) -> dict[Path, Part]:
        found = dict.fromkeys(self.others, Part())
        for path, names in self.partial.items():
            if path in self.whole:
                tests = (x.defines for x in statements(read_source(path)) if is_test(x.node))
                found[path] = Part(True, frozenset().union(*tests) & (self.words | names))
            else:
                found[path] = Part(False, names)
        return found

    def used(self, path: Path) -> list[Statement]:
        """Give the statements of a Python file that the kernel may depend on."""
        content, names = read_source(path), self.partial[path]
        if path not in self.whole:
            return list(Part(False, names).chosen(path.name, content))
        return [x for x in statements(content) if not x.is_definition or x.defines & (self.words | names)]

    def follow(self) -> None:
        """Add the modules that are imported, to any depth."""
        before = None
        while before != (now := (len(self.words), len(self.whole), dict(self.partial))):
            before = now
            for path in list(self.partial):
                used = self.used(path)
                words = frozenset().union(*(x.words for x in used))
                self.words |= words
                for imported in (x for statement in used for x in statement.imports):
                    self._import(path, imported, words, whole=True)
                for imported in self._imports_on_the_way(path):
                    self._import(path, imported, frozenset(), whole=False)

    def _imports_on_the_way(self, path: Path) -> list[Import]:
        every = statements(read_source(path))
        chosen = [x for x in every if not x.is_definition and path.name != "conftest.py"]
        if is_test_file(path):  # what other tests import is theirs
            variables = set().union(*(x.variables for x in every))
            chosen = [x for x in chosen if not x.defines & variables]
        return [imported for statement in chosen for imported in statement.imports]

    def _import(self, importer: Path, imported: Import, words: frozenset[str], whole: bool) -> None:
        top = imported.module.partition(".")[0]
        if not imported.level and (top in FRAMEWORKS or top in sys.stdlib_module_names):
            return
        if (importer, imported, words) in self._followed:
            return
        self._followed.add((importer, imported, words))
        folder = importer.parents[min(imported.level, len(importer.parents)) - 1] if imported.level else None
        module = module_file(imported.module or "__init__", folder)
        below = imported.name and module_file(f"{imported.module}.{imported.name}".lstrip("."), folder)
        if below and self.project.owns(below):
            self.add(below, whole=whole)
        if module and self.project.owns(module):
            self.add(module, [imported.name] if whole and imported.name else [], whole=whole and not below)
            if whole and not imported.name and not folder:  # `import a.b` also gives the names of `a`
                for depth in range(1, imported.module.count(".") + 1):
                    if package := module_file(imported.module.rsplit(".", depth)[0]):
                        defined = set().union(*(x.defines for x in statements(read_source(package))))
                        self.add(package, words & defined, whole=False)

    def add_named_files(self) -> None:
        """Add the files whose names the code spells out, which a compiler or a driver may read unseen."""
        texts = {path: set().union(*(x.texts for x in self._reachable(path))) for path in self.partial}
        stems = {text for found in texts.values() for text in found if re.fullmatch(r"[\w/-]{1,99}", text)}
        for path, found in texts.items():
            self.include_folders.update(
                path.parent / x.removeprefix("-I") for x in found if x.startswith("-I")
            )
            for text in found:
                self._add_includes(path, text)
                if text in SOURCE_SUFFIXES:  # the rest of the name is the module's, or another text
                    for stem in {path.stem, *stems}:
                        self._add_named(path, stem + text)
                elif _FILE_NAME.fullmatch(text) and not text.endswith(".py"):
                    self._add_named(path, text)

    def names_a_kind_of_source(self) -> bool:
        """Tell whether the code has a text that ends like a source's name."""
        texts = (text for path in self.partial for x in self._reachable(path) for text in x.texts)
        return any(text.endswith(SOURCE_SUFFIXES) and _FILE_NAME.fullmatch(text) for text in texts)

    def _reachable(self, path: Path) -> list[Statement]:
        """Give the used statements, but for what is assigned to a variable that nothing reads."""
        return [x for x in self.used(path) if x.has_effect or x.defines & (self.words | self.partial[path])]

    def _add_named(self, module: Path, name: str) -> None:
        found = [module.parent / name]
        if name.endswith(SOURCE_SUFFIXES):
            if "*" in name and not name.startswith("/") and "**" not in name:
                found = list(module.parent.glob(name))
            elif not os.path.isfile(found[0]):
                shared = {x: len(os.path.commonpath([x, module])) for x in self.project.search(name)}
                found = [x for x in shared if shared[x] == max(shared.values())]
        for path in (x.resolve() for x in found if os.path.isfile(x)):
            if self.project.owns(path) and not self.project.is_cached(path):
                self.add(path)

    def add_headers(self) -> None:
        """Add what the files include, to any depth and under any condition."""
        while waiting := self.others - self._scanned:
            self._scanned |= waiting
            for path in waiting:
                if b"include" in (content := read_source(path)) and b"\0" not in content:
                    self._add_includes(path, content.decode("latin-1"))

    def _add_includes(self, path: Path, text: str) -> None:
        for quoted, angled, macro in _INCLUDE.findall(_COMMENT.sub(r"\1", text)):
            name = quoted or angled
            if macro:
                if path.suffix in SOURCE_SUFFIXES:
                    self.unknown.add(f"{path.name} includes the macro {macro}")
                continue
            if quoted and path.suffix != ".py" and os.path.isfile(path.parent / name):
                found = [path.parent / name]
            else:
                found = [x / name for x in (path.parent, *self.include_folders) if os.path.isfile(x / name)]
                found = (
                    found
                    if any(x.parent != path.parent for x in found)
                    else found + self.project.search(name)
                )
            self.others.update(filter(self.project.owns, (x.resolve() for x in found)))
            if quoted and not found and not is_library_header(name):
                self.unknown.add(f"{path.name} includes {name}, which is not found")

    def operator_spaces(self) -> set[str]:
        """Give the x of each `torch.ops.x.y` that the kernel calls, PyTorch's own aside."""
        spaces = (x.operator_spaces for path in self.partial for x in self._reachable(path))
        return set().union(*spaces) - _PYTORCHS_OPERATORS

    def gaps(self, explained: Iterable[Path] = ()) -> list[str]:
        """Say why the files may not be all. The sources of the `explained` binaries are known."""
        found = self.unknown | {f"it loads the binary {x.name}" for x in self.binaries.difference(explained)}
        for space in self.operator_spaces():
            if not any(defines_operators(path, space) for path in self.whole | self.others):
                found.add(f"no file is known to define torch.ops.{space}")
        return sorted(found)


def defines_operators(path: Path, space: str) -> bool:
    pattern = rf"""["']{space}::|(Library|LIBRARY\w*)\(\s*["']?{space}\b|= ["']{space}["']"""
    return bool(re.search(pattern, read_source(path).decode("latin-1")))
