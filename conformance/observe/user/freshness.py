"""The files that a recording watches: how it stores them, and which have changed since."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zeroulp.conformance.observe.user.cases import UserCase
from zeroulp.conformance.observe.user.files import SOURCE_SUFFIXES, is_test_file, module_file, module_name
from zeroulp.conformance.observe.user.sources import NO_CODE, Part, Sources, defines_operators


def _relative(path: Path, beside: Path) -> str:
    return Path(os.path.relpath(path, beside.parent)).as_posix()


def _label(case: UserCase, path: Path) -> str:
    """Name a file for a message."""
    if path == case.definition[2]:
        return path.name
    is_module = path.suffix == ".py" and not is_test_file(path)
    return (is_module and module_name(path)) or _relative(path, case.test_file)


def stored_files(case: UserCase, found: Sources) -> list[dict[str, Any]]:
    """Describe the kernel's files so that another checkout finds them, wherever it installs a package."""
    parts = dict(sorted(found.parts().items()))
    modules = {
        x: name for x in parts if x.suffix == ".py" and not is_test_file(x) and (name := module_name(x))
    }
    named = {path: name for name, path in case.named.items()}
    entries = []
    for path, part in parts.items():
        entry: dict[str, Any] = {"path": _relative(path, case.test_file), "digest": part.digest(path)}
        nearest = max((case.test_file, *modules), key=lambda x: len(os.path.commonpath([x, path])))
        if path in named:
            entry["source"] = named[path]
        elif nearest in modules:
            entry["module"] = [modules[nearest], _relative(path, nearest)]
        if path == case.definition[2]:
            entry["defines_kernel"] = True
        entries.append(entry | {"whole": part.whole, "names": sorted(part.names)})
    return entries


def changed_files(case: UserCase, entries: list[dict[str, Any]]) -> set[str]:
    """Name the stored files that have changed, or else those that the kernel has gained."""
    case.require_file()
    changed, watched = set(), {}
    for entry in entries:
        path = (case.test_file.parent / entry["path"]).resolve()
        if "source" in entry:
            if entry["source"] not in case.named:
                changed.add(entry["source"])
                continue
            path = case.named[entry["source"]]
        elif "module" in entry and (module := module_file(entry["module"][0])):
            beside = (module.parent / entry["module"][1]).resolve()
            path = beside if beside.is_file() else path
        if entry.get("defines_kernel") and path != case.definition[2]:
            changed.add("the kernel's module")
        part = watched[path] = Part(entry["whole"], frozenset(entry["names"]))
        if (part.digest(path) if path.is_file() else NO_CODE) != entry["digest"]:
            changed.add(_label(case, path))
    return changed or _unwatched(case, case.sources().parts(), watched)


def _unwatched(case: UserCase, needed: Mapping[Path, Part], watched: Mapping[Path, Part]) -> set[str]:
    def is_watched(path: Path, part: Part) -> bool:
        had = watched.get(path)
        return had is not None and (had.whole or (not part.whole and part.names <= had.names))

    return {
        f"{_label(case, path)} (not watched then)"
        for path, part in needed.items()
        if not is_watched(path, part) and part.digest(path) != NO_CODE
    }


def changed_in_format_1(case: UserCase, digests: Mapping[str, str]) -> set[str]:
    """Compare the files of a recording that was made without tracing, and find those that it left out.

    It has the kernel's file under that file's name, `sources` as given, and modules under their names.
    """
    case.require_file()
    _, name, own = case.definition
    changed, watched = set(), {}
    for label, digest in digests.items():
        is_own = own is not None and label == own.name
        path = own if is_own else case.named.get(label.removeprefix("./")) or module_file(label)
        if not path:
            changed.add(label)
            continue
        kept = frozenset(name.split(".")[:1] if is_own else ())
        if Part(True, kept).digest(path) != digest:
            changed.add(label)
        watched[path] = Part()
    if changed:
        return changed
    function = case.function
    has_state = any(getattr(function, x, None) for x in ("__closure__", "__defaults__", "__self__"))
    has_state |= not inspect.isroutine(function) and bool(getattr(function, "__dict__", None))
    found = case.sources(case.makers if has_state else case.makers[:1])
    if not has_state or own not in found.partial:  # the test only chose the kernel
        watched.setdefault(case.test_file, Part())
    for space in found.operator_spaces():
        for path in watched:
            if path.suffix == ".py" and path != case.test_file and defines_operators(path, space):
                found.add_every_definition(path)
    found.follow()
    found.add_named_files()
    found.add_headers()
    gaps = found.gaps()
    if found.names_a_kind_of_source() and not any(x.suffix in SOURCE_SUFFIXES for x in found.others):
        gaps.append("it builds a source's name")
    if own not in found.partial and not found.whole:
        gaps.append("it is not in your Python code")
    if gaps and not case.named:
        return {f"perhaps a file that was not watched then ({gaps[0]})"}
    return _unwatched(case, found.parts(), watched)
