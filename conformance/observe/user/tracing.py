"""The files that a recording process reads, loads and compiles, and the code that a launch runs.

A kernel may read its source on import, or once for many tests. So events are kept from the start of the run,
each with the calls that led to it.
"""

import dis
import importlib
import inspect
import os
import re
import shlex
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, wraps
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

from zeroulp.conformance.observe.user.files import FRAMEWORKS

Kind = Literal["read", "module", "binary", "command"]
_CACHED_FUNCTION = type(cache(len))
_import_module = importlib.import_module
_RUNNERS = ("zeroulp", "_pytest")
"""What these read, such as a source to digest, decides no kernel's bits."""


class Code(NamedTuple):
    """A function's or a module's code. Python's own objects are equal even if their files differ."""

    filename: str
    body: CodeType

    @classmethod
    def of(cls, body: CodeType) -> "Code":
        return cls(body.co_filename, body)

    @property
    def path(self) -> Path:
        return _absolute(self.filename)


@dataclass(frozen=True)
class Call:
    code: Code
    line: int
    texts: frozenset[str]
    """Those of its arguments that are part of the file's name."""


@dataclass(frozen=True)
class Event:
    kind: Kind
    path: Path
    """For a command, the folder in which it ran."""
    command: tuple[str, ...]
    by: Path | None
    """The file whose code asked for it, through Python's own library at most. None for a framework."""
    stack: tuple[Call, ...]
    """From the innermost call outward, as far as the module being imported. Frameworks are left out."""
    test: str


@dataclass
class Launch:
    """The Python code that ran during a kernel's launches, frameworks aside."""

    calls: dict[Code, set[frozenset[str]]] = field(default_factory=lambda: defaultdict(set))
    """With the texts among each call's arguments."""
    call_sites: set[tuple[Code, int]] = field(default_factory=set)
    events: set[Event] = field(default_factory=set)

    def may_reuse(self, event: Event, words: Set[str]) -> bool:
        """Tell whether the launch may have skipped an earlier event, because its result was kept.

        It may if it made one of the calls that led to the event, but not the next one. `words` are the
        names that the kernel's code refers to.
        """
        for inner, call in zip((None, *event.stack), event.stack, strict=False):
            if call.code not in self.calls:
                is_method = call.code.body.co_varnames[:1] in (("self",), ("cls",))
                if is_method and any(call.code.body.co_name in code.body.co_names for code in self.calls):
                    return True  # as with `cached_property`, which hides the call
            elif any(call.texts <= texts for texts in self.calls[call.code]):
                if inner is None:
                    return True
                is_known = (
                    inner.code.body.co_qualname.partition(".")[0] in words
                    or inner.code.body.co_name[0] == "<"
                )
                if is_known and (call.code, call.line) not in self.call_sites:
                    return True
        return False


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_pythons(frame: FrameType) -> bool:
    return _package(frame) in sys.stdlib_module_names or frame.f_code.co_filename.startswith("<")


def _may_be_users(frame: FrameType) -> bool:
    return not _is_pythons(frame) and _package(frame) not in FRAMEWORKS


def _callers(frame: FrameType | None) -> list[FrameType]:
    """Give the frames that are not Python's own, outward to a module being imported or to pytest's hook."""
    frames = []
    while frame and _package(frame) != "pluggy":
        if not _is_pythons(frame):
            frames.append(frame)
            if frame.f_code.co_name == "<module>":
                break
        frame = frame.f_back
    return frames


def _is_in_a_call(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] != "IMPORT_NAME"


@cache
def _steady_arguments(code: CodeType) -> list[str]:
    assigned = {x.argval for x in dis.get_instructions(code) if x.opname.startswith("STORE_")}
    return [
        name for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if name not in assigned
    ]


def _texts(values: Any) -> frozenset[str]:
    return frozenset(str(x) for x in values if issubclass(type(x), str | Path))


def _argument_texts(frame: FrameType) -> frozenset[str]:
    return _texts(map(frame.f_locals.get, _steady_arguments(frame.f_code)))


def _name_parts(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text))


class Tracer:
    def __init__(self) -> None:
        self.events: set[Event] = set()
        self.products: dict[Path, Event | None] = {}
        """The files that this process made, with the command that did it."""
        self.earlier_modules: dict[str, ModuleType] = {}
        """What these read on import was not seen."""
        self.test = ""
        self._is_on = self._is_hooked = False
        self._launch: Launch | None = None
        self._import_spy = patch.object(importlib, "import_module", self._import_module)

    def start(self) -> None:
        if not self._is_hooked:  # Python has no way to remove the hook
            sys.addaudithook(self._audit)
        if not self._is_on:
            self.events, self.products, self.earlier_modules = set(), {}, dict(sys.modules)
            self._import_spy.start()
        self._is_on = self._is_hooked = True

    def stop(self) -> None:
        if self._is_on:
            self._import_spy.stop()
        self._is_on = False

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        """Stand in for `importlib.import_module`, which raises no event for a module that it has already."""
        module = _import_module(name, package)
        if self._is_on and name.partition(".")[0] not in FRAMEWORKS and getattr(module, "__file__", None):
            self._note("module", module.__file__, sys._getframe(1))
        return module

    def _audit(self, name: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_on:
            return
        match name, arguments:
            case "open", (str() | bytes() | Path() as path, _, flags):
                if flags & (os.O_TRUNC | os.O_EXCL | os.O_APPEND):
                    self.products[_absolute(path)] = None
                else:
                    self._note("read", path, sys._getframe().f_back)
            case "os.rename", (_, path, *_):
                self.products[_absolute(path)] = None
            case "exec", (CodeType(co_name="<module>", co_filename=path),) if not path.startswith("<"):
                if not path.endswith("__init__.py"):  # it comes with the module below it
                    self._note("module", path, sys._getframe().f_back)
            case ("import", (_, str(path), *_)) | ("ctypes.dlopen", (str() | Path() as path,)):
                self._note("binary", _library_file(str(path)), sys._getframe().f_back)
            case "subprocess.Popen", (_, command, folder, _):
                self._note("command", folder or ".", sys._getframe().f_back, _command_words(command))
            case ("os.system", (command,)) | ("os.spawn", (_, _, command, _)):
                self._note("command", ".", sys._getframe().f_back, _command_words(command))

    def _note(self, kind: Kind, name: Any, frame: FrameType | None, command: tuple[str, ...] = ()) -> None:
        path = _absolute(name)
        is_plain_read = frame and (_may_be_users(frame) or _package(frame) == "pathlib")
        if kind == "read" and path.suffix in (".py", ".pyc") and not is_plain_read:
            return  # an import, which is an event of its own, or a traceback
        parts, frames = _name_parts(" ".join((str(path), *command))), _callers(frame)
        if frames and _package(frames[0]) in _RUNNERS:
            return
        if frames and frames[-1].f_code.co_name == "<module>" and not _may_be_users(frames[-1]):
            return  # a framework is being imported
        if kind == "module" and not (frames and _may_be_users(frames[0]) and _is_in_a_call(frames[0])):
            return  # import statements are read from the source
        stack = tuple(
            Call(
                Code.of(x.f_code),
                x.f_lineno,
                frozenset(t for t in _argument_texts(x) if _name_parts(t) <= parts),
            )
            for x in filter(_may_be_users, frames)
        )
        by = Code.of(frames[0].f_code).path if frames and _may_be_users(frames[0]) else None
        event = Event(kind, path, command, by, stack, self.test)
        self.events.add(event)
        if self._launch:
            self._launch.events.add(event)
        if "-o" in command[:-1]:
            self.products[_absolute(path / command[command.index("-o") + 1])] = event

    @contextmanager
    def launching(self) -> Iterator[Launch]:
        """Follow the calls made inside the block, and in the threads that it starts."""
        launch = self._launch = Launch()
        imports: dict[int, int] = defaultdict(int)

        def profile(frame: FrameType, what: str, _: Any) -> None:
            # Only the first launch imports, so what runs meanwhile would depend on the order of the tests.
            if frame.f_code.co_name == "<module>":
                imports[threading.get_ident()] += {"call": 1, "return": -1}.get(what, 0)
            if what != "call" or imports[threading.get_ident()]:
                return
            if _may_be_users(frame):
                called(frame.f_code, _argument_texts(frame), frame.f_back)
            # Triton keeps the function that it compiles as `fn`, and never calls it.
            if frame.f_code.co_name in ("run", "__getitem__"):
                compiled = inspect.getattr_static(frame.f_locals.get("self"), "fn", None)
                if (
                    isinstance(compiled, FunctionType)
                    and str(compiled.__module__).partition(".")[0] not in FRAMEWORKS
                ):
                    launch.calls[Code.of(compiled.__code__)].add(frozenset())

        def called(code: CodeType, texts: frozenset[str], caller: FrameType | None) -> None:
            if imports[threading.get_ident()]:
                return
            launch.calls[Code.of(code)].add(texts)
            if caller:
                launch.call_sites.add((Code.of(caller.f_code), caller.f_lineno))

        with ExitStack() as undo:
            for module, name, function in list(self._cached_functions()):
                undo.enter_context(patch.object(module, name, _reporting(function, called)))
            undo.callback(setattr, self, "_launch", None)
            undo.callback(threading.setprofile, threading.getprofile())
            earlier: Any = sys.getprofile()
            # It is a profile of cProfile's, a function or None.
            undo.callback(getattr(earlier, "enable", lambda: sys.setprofile(earlier)))
            threading.setprofile(profile)
            sys.setprofile(profile)
            yield launch

    def _cached_functions(self) -> Iterator[tuple[Any, str, Any]]:
        """Find the functions under `functools.cache` that led to an event. A profiler misses their hits."""
        codes = {call.code.body for event in list(self.events) for call in event.stack}
        for name, module in list(sys.modules.items()):
            if name not in self.earlier_modules and name.partition(".")[0] not in FRAMEWORKS:
                for key, x in list(getattr(module, "__dict__", {}).items()):
                    if type(x) is _CACHED_FUNCTION and getattr(inspect.unwrap(x), "__code__", None) in codes:
                        yield module, key, x


def _reporting(cached: Any, report: Callable[[CodeType, frozenset[str], FrameType], None]) -> Any:
    function = inspect.unwrap(cached)
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())

    @wraps(cached)
    def call(*arguments: Any, **keywords: Any) -> Any:
        report(function.__code__, _texts((*arguments, *keywords.values(), *defaults)), sys._getframe(1))
        return cached(*arguments, **keywords)

    vars(call).update(cache_clear=cached.cache_clear, cache_info=cached.cache_info)
    return call


def _absolute(path: Any) -> Path:
    return Path(os.path.realpath(os.fsdecode(path)))


def _library_file(name: str) -> str:
    """Give the file that `dlopen` takes for a name."""
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    if os.path.dirname(name):
        return name
    return os.path.join(next((x for x in folders if os.path.exists(os.path.join(x, name))), "/usr/lib"), name)


def _command_words(command: Any) -> tuple[str, ...]:
    words = [os.fsdecode(x) for x in (command if isinstance(command, list | tuple) else [command])]
    if len(words) == 1 or (words[1:2] == ["-c"] and words[0].endswith("sh")):
        with suppress(ValueError):
            return tuple(shlex.split(words[-1]))
    return tuple(words)


TRACER = Tracer()
