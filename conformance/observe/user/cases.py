"""A kernel under test: where the search for its files starts, and what a traced launch adds to them."""

import hashlib
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from zeroulp.conformance.observe.digests import tensors_digest
from zeroulp.conformance.observe.host import to_numpy
from zeroulp.conformance.observe.user.files import (
    BINARY_SUFFIXES,
    FRAMEWORKS,
    SOURCE_SUFFIXES,
    Project,
    is_test_file,
    module_file,
)
from zeroulp.conformance.observe.user.kernels import UserKernel
from zeroulp.conformance.observe.user.python import read_source, statements
from zeroulp.conformance.observe.user.sources import Sources
from zeroulp.conformance.observe.user.tracing import TRACER, Code, Event, Launch
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.models.model import Model

_COMPILER = re.compile(r"(.*-)?(nvcc|ptxas|gcc|g\+\+|cc|c\+\+|clang|clang\+\+)(-[\d.]+)?(\.exe)?")
_SHELL_SYNTAX = re.compile(r"[;|&$`*]|^@")


@dataclass(frozen=True)
class UserCase:
    kernel: UserKernel
    model: Model
    inputs: Mapping[str, Any]
    named: Mapping[str, Path]
    """The user's `sources`."""
    test_file: Path
    makers: Sequence[Code]
    """The test's function, then the fixtures that it asks for."""
    fixtures: Sequence[Code]
    """All of its fixtures, automatic ones too."""

    @cached_property
    def _unpacked(self) -> tuple[Any, list[Any]]:
        function, settings = self.kernel.function, [self.kernel.arrays, self.kernel.options]
        while isinstance(function, partial):
            settings, function = [*settings, function.args, function.keywords], function.func
        return function, settings

    @property
    def function(self) -> Any:
        return self._unpacked[0]

    @cached_property
    def definition(self) -> tuple[str, str, Path | None]:
        """The kernel's module, its name there, and that module's file."""
        if isinstance(self.function, str):
            module, _, name = self.function.partition(":")
            return module, name, module_file(module)
        return _definition(self.function)

    def __post_init__(self) -> None:
        """Refuse bad sources and options before any launch."""
        for path in self.named.values():
            read_source(path)
        _setting_form(self._unpacked[1])

    def require_file(self) -> None:
        module, name, path = self.definition
        if not path and isinstance(self.function, str):
            raise InputError(
                f"the file of the kernel {module}:{name} is not found; check the name and the path"
            )

    @cached_property
    def digests(self) -> dict[str, str]:
        """Digests of the call, under the words by which a stale recording names what has changed."""
        call = f"{self.definition[1]} {_setting_form(self._unpacked[1])}"
        return {
            "inputs": tensors_digest({key: np.asarray(x) for key, x in self.inputs.items()}),
            "the kernel's name or options": hashlib.sha256(
                call.encode(errors="backslashreplace")
            ).hexdigest(),
        }

    @property
    def is_made_by_test(self) -> bool:
        """Whether the kernel is a lambda, a closure or an object, which its name does not identify."""
        if isinstance(self.function, str):
            return False
        module = sys.modules.get(self.definition[0])
        return not inspect.isroutine(self.function) or all(
            x is not self.function for x in getattr(module, "__dict__", {}).values()
        )

    def sources(self, makers: Iterable[Code] | None = None) -> Sources:
        """Find the modules that the code leads to."""
        found = Sources(Project(self.test_file, self.definition[0].partition(".")[0]))
        for module, name, path in (self.definition, *map(_definition, _callables(self._unpacked[1]))):
            if path and module.partition(".")[0] not in FRAMEWORKS and found.project.owns(path):
                found.add(path, name.split("."), whole=not self._holds_tests(path))
        if self.is_made_by_test:
            for code in self.makers if makers is None else makers:
                self._add_code(found, code, whole=False)
        for path in self.named.values():
            if path.suffix == ".py":
                found.add_every_definition(path)
            else:
                found.others.add(path)
        found.follow()
        return found

    def _holds_tests(self, path: Path) -> bool:
        return path == self.test_file or is_test_file(path)

    def _add_code(self, found: Sources, code: Code, whole: bool) -> None:
        path = code.path
        if path.suffix != ".py" or not _is_source(found, path):
            return
        names = set(code.body.co_qualname.split("."))
        if code.body.co_name != "<module>":  # a lambda has the name that it is assigned to
            around = (x for x in statements(read_source(path)) if code.body.co_firstlineno in x.lines)
            names.update(*(x.defines for x in around))
        found.add(path, (x for x in names if x.isidentifier()), whole=whole and not self._holds_tests(path))

    def traced_sources(self, launch: Launch) -> Sources:
        """Find all of the kernel's files, or refuse where that takes `sources`."""
        found = self.sources()
        ran = [code for code in launch.calls if _is_source(found, code.path)]
        for code in ran:
            self._add_code(found, code, whole=True)
        waiting, before = set(TRACER.events), None
        while before != (now := (len(waiting), len(found.whole))):
            before = now
            found.follow()
            for event in [x for x in waiting if self._is_kernels(x, launch, found)]:
                waiting.remove(event)
                _add_event(found, event)
        found.add_named_files()
        found.add_headers()
        found.others -= TRACER.products.keys() - set(self.named.values())
        gaps = found.gaps(explained=TRACER.products)
        if not ran and not found.others:
            gaps.append("none of your Python code ran")
        earlier = {getattr(x, "__dict__", {}).get("__file__") for x in TRACER.earlier_modules.values()}
        gaps += [f"{x.name} was imported before zeroulp's plugin" for x in found.whole if str(x) in earlier]
        if gaps and not self.named:
            raise InputError(
                f"not recorded, since the kernel's files cannot all be known: {gaps[0]}; "
                "name the files that it is built from in sources=[...]"
            )
        return found

    def _is_kernels(self, event: Event, launch: Launch, found: Sources) -> bool:
        """Tell whether the kernel may depend on something that happened in this process."""
        outermost = event.stack[-1] if event.stack else None
        if outermost and outermost.code.body.co_name == "<module>":
            path = outermost.code.path
            if path in found.whole:
                return True
            if path in found.partial and any(outermost.line in x.lines for x in found.used(path)):
                return True
        elif event in launch.events:
            return True
        if launch.may_reuse(event, found.words):
            return True
        # Else it is the kernel's only if this test, or what prepares it, asked for it.
        by_test = self.makers if event.test == TRACER.test else self.makers[1:]
        codes = [call.code for call in event.stack]
        if self.is_made_by_test and any(code in by_test for code in codes):
            return True
        return any(code.path in found.whole for code in codes) and any(
            code in (*by_test, *self.fixtures)
            or (code.body.co_name.startswith(("<module>", "pytest_")) and code.path.name == "conftest.py")
            for code in codes
        )


def _is_source(found: Sources, path: Path) -> bool:
    project = found.project
    return (
        os.path.isfile(path) and project.owns(path) and (path in found.partial or not project.is_cached(path))
    )


def _add_event(found: Sources, event: Event) -> None:
    path, project = event.path, found.project
    by_user = event.by is not None and project.owns(event.by)
    if event.kind == "command":
        _add_command(found, event)
    elif path in TRACER.products:
        if command := TRACER.products[path]:
            _add_command(found, command)
    elif event.kind == "binary" or path.suffix in BINARY_SUFFIXES:
        if os.path.isfile(path) and project.owns(path) and (by_user or not project.is_cached(path)):
            found.binaries.add(path)
    elif os.path.isfile(path) and project.owns(path):
        is_code = path.suffix in (*SOURCE_SUFFIXES, ".py")
        if event.kind == "module" and not by_user:
            return
        if (by_user and is_code) or (
            not project.is_cached(path) and (by_user or is_code or project.holds(path))
        ):
            found.add(path)


def _add_command(found: Sources, event: Event, seen: tuple[Event, ...] = ()) -> None:
    """Add the files that a command names. Only of a compiler is it known that it reads no others."""
    seen, by_user = (*seen, event), event.by is not None and found.project.owns(event.by)
    for word, following in zip(event.command, (*event.command[1:], ""), strict=True):
        if flag := re.match(r"-I|-isystem|-iquote|--include-path=?", word):
            found.include_folders.add(event.path / (word[flag.end() :] or following))
        path = Path(os.path.realpath(event.path / word))
        if path.suffix in (*SOURCE_SUFFIXES, *BINARY_SUFFIXES, ".py") and _is_source(found, path):
            if path not in TRACER.products:
                found.add(path)
            elif (earlier := TRACER.products[path]) and earlier not in seen:
                _add_command(found, earlier, seen)
    program = os.path.basename(event.command[0]) if event.command else ""
    is_plain = not any(map(_SHELL_SYNTAX.search, event.command))
    if by_user and not (is_plain and (_COMPILER.fullmatch(program) or program == "nvidia-smi")):
        found.unknown.add(f"it runs {program}")


def _definition(function: Any) -> tuple[str, str, Path | None]:
    function = inspect.unwrap(function)
    function = function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
    module = function.__module__ or ""
    file = getattr(sys.modules.get(module), "__file__", None)
    return module, function.__qualname__, Path(file).resolve() if file else None


def _callables(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for x in value.values() if isinstance(value, Mapping) else value:
            yield from _callables(x)
    elif callable(value):
        yield value


def _setting_form(value: Any) -> str:
    if isinstance(value, Mapping):
        value = sorted(value.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_setting_form, value))}]"
    if getattr(value, "ndim", 0):  # its repr would leave elements out
        return tensors_digest({"": to_numpy("an option", value)})
    if " at 0x" in repr(value):
        raise InputError(f"the option {value!r:.60} cannot be recorded; pass numbers, text or arrays")
    return repr(value)
