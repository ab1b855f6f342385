"""A name for every tensor and value in a pickled object, however it is nested."""

from collections.abc import Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from zeroulp.conformance.dumps.readers.base import MAX_ENTRIES, Contents, Entry, add_entry
from zeroulp.conformance.dumps.readers.pickles import Call, Name
from zeroulp.conformance.dumps.readers.torch_objects import Storages, are_numbers, to_array
from zeroulp.simulator.errors import InputError

MAX_DEPTH = 100
MAX_NAME_LENGTH = 1000

Parts = Iterable[tuple[Any, Any]]
"""Keys and values. A value with an empty key goes by the name of the whole."""


def contents_of(path: Path, root: Any, storages: Storages) -> Contents:
    """What a file holds whose pickle gave `root`. A root that is a tensor itself has the file's name."""
    entries: dict[str, Entry] = {}
    for name, entry in (found := find_entries(root, storages)).items():
        add_entry(entries, name or path.stem, entry)
    return Contents(entries, lone=list(found) == [""])


def find_entries(root: Any, storages: Storages, name: str = "") -> dict[str, Entry]:
    """Name each value by the keys and positions that lead to it, joined with dots.

    Only None and empty containers give no entry. What cannot be read gives one that says why.
    """
    entries: dict[str, Entry] = {}
    visits = count()

    def visit(path: str, x: Any, outer: tuple[int, ...]) -> None:
        if len(outer) > MAX_DEPTH or len(path) > MAX_NAME_LENGTH or next(visits) > MAX_ENTRIES:
            raise InputError(
                f"it is over the limits of {MAX_DEPTH} levels, {MAX_ENTRIES:,} entries and names of "
                f"{MAX_NAME_LENGTH} characters; save a flat dict of the tensors that are needed"
            )
        if x is None or id(x) in outer:  # a container may hold itself
            return
        if (parts := _parts(x)) is None:
            add_entry(entries, path, partial(to_array, x, storages))
            parts = _attributes(x)
        for key, part in parts:
            visit(".".join(filter(None, (path, str(key)))), part, (*outer, id(x)))

    visit(name, root, ())
    return entries


def _parts(x: Any) -> Parts | None:
    """What a container holds, or None for what is read as one array."""
    match x:
        case dict():
            return x.items()
        case list() | tuple():
            return None if x and are_numbers(x) else enumerate(x)
        case Call(Name(_, "_reconstruct"), state=(_, shape, _, _, list(objects))):  # an object array
            if are_numbers(objects):
                return None
            return enumerate(objects) if shape else [("", value) for value in objects]
        case Call(Name("collections", "OrderedDict"), (), {"_metadata": _} as state, items):
            # A state_dict notes there the version of each module's code.
            return [*items.items(), *((key, value) for key, value in state.items() if key != "_metadata")]
        case Call(Name("collections", "defaultdict" | "deque")):  # made from a factory, or a length
            return x.items.items()
        case (
            Call(Name("torch.return_types", _), (values, more))
            | Call(Name("torch", "Size"), (values,), more)
            | Call(Name("collections", "Counter"), (values,), more)
            | Call(Name("builtins" | "__builtin__", "set" | "frozenset"), (values,), more)
        ):
            return [("", values), ("", more)]
        case Call(Name("copyreg" | "copy_reg", "_reconstructor"), (_, _, values)):  # in protocols 0 and 1
            return [("", values), *_added(x)]
        case Call(function, tuple(arguments)) if (
            x.is_new
            or x.items
            or isinstance(x.state, dict)
            or function in (Name("collections", "OrderedDict"), Name("types", "SimpleNamespace"))
        ):
            # A named tuple's fields are its arguments. Their names are in its class, and not in the file.
            return [*enumerate(arguments), *_added(x)]
    return None


def _added(x: Call) -> Parts:
    """What an object was given after it was made."""
    return [*x.items.items(), *_of_state(x.state)]


def _attributes(x: Any) -> Parts:
    """What was set on a tensor, such as a scale, or the tensors that a subclass wraps."""
    match x:
        case Call(Name(_, "_rebuild_parameter_with_state" | "_rebuild_from_type_v2"), (_, _, _, state)):
            return _of_state(state)
    return ()


def _of_state(state: Any) -> Parts:
    match state:
        case (None | dict() as attributes, dict(slots)):
            return [("", attributes), ("", slots)]
    return [("", state)]
