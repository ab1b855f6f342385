"""Digests of what decides a user's kernel's outputs. Nothing is imported, so no GPU library is needed."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

import numpy as np

from zeroulp.conformance.digests import cuda_form, python_form, tensors_digest
from zeroulp.conformance.host import to_numpy
from zeroulp.conformance.user_kernels import UserKernel
from zeroulp.simulator.errors import InputError

_C_SUFFIXES = (".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp")


def digests_of(
    kernel: UserKernel, inputs: Mapping[str, Any], files: Mapping[str, Path], project: Path
) -> dict[str, str]:
    """Under the words by which a stale recording names what has changed."""
    function, settings = kernel.function, [kernel.arrays, kernel.options]
    while isinstance(function, partial):
        settings, function = [*settings, function.args, function.keywords], function.func
    if isinstance(function, str):
        module, _, name = function.partition(":")
        path = _module_file(module)
    else:
        function = inspect.unwrap(function)
        function = function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
        module, name = function.__module__ or "", function.__qualname__
        path = getattr(sys.modules.get(module), "__file__", None)
    if not path:
        raise InputError(f"the file of the kernel {module}:{name} is not found; check the name and the path")
    own, text = Path(path), _read(Path(path))
    found = {
        "inputs": tensors_digest({key: np.asarray(x) for key, x in inputs.items()}),
        "the kernel's name or options": _digest(f"{name} {_setting_form(settings)}"),
        own.name: _file_digest(own.suffix, text, name.partition(".")[0]),
    }
    imported = _project_imports(text, module, own, project) if own.suffix == ".py" else ()
    for label, file in (*imported, *files.items()):
        found[label if label != own.name else f"./{label}"] = _file_digest(file.suffix, _read(file))
    return found


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"cannot read the source {path}: {error.strerror}; name one file at a time"
        ) from None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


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


@lru_cache(256)
def _file_digest(suffix: str, content: bytes, keep: str = "") -> str:
    """Comments and layout do not count in Python and C. Nor do tests, but for the one named `keep`."""
    if suffix in _C_SUFFIXES:
        return _digest(cuda_form(content.decode("latin-1").replace("\r\n", "\n")))
    if suffix != ".py":
        return hashlib.sha256(content).hexdigest()
    tree = _parsed(content)
    tree.body = [node for node in tree.body if not _is_test(node) or getattr(node, "name", "") == keep]
    # Triton reads annotations, which `python_form` leaves out.
    notes = [ast.Expr(x) for node in ast.walk(tree) if (x := getattr(node, "annotation", None))]
    tree.body += notes
    return _digest(python_form(ast.unparse(tree)))


def _parsed(content: bytes) -> ast.Module:
    try:
        return ast.parse(content)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"a source of the kernel is not valid Python: {error}") from None


def _is_test(node: ast.stmt) -> bool:
    return isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name.startswith(("test_", "Test"))


def _module_file(name: str) -> str | None:
    """`find_spec` alone would import the packages above the module."""
    first, *others = name.split(".")
    try:
        spec = find_spec(first)
    except ValueError:
        return None
    for part in others:
        places = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(places)) if places else None
    return spec.origin if spec and spec.has_location else None


def _project_imports(content: bytes, module: str, own: Path, project: Path) -> Iterator[tuple[str, Path]]:
    """The modules that a file imports itself, and that lie in the project but not in an environment."""
    package = module if own.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(_parsed(content)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = [base, *(f"{base}.{alias.name}" for alias in node.names)]
        for name in names:
            top = name.partition(".")[0]
            if top == "zeroulp" or top in sys.stdlib_module_names or not (found := _module_file(name)):
                continue
            path = Path(found).resolve()
            installed = {"site-packages", "dist-packages"}.intersection(path.parts)
            if path.suffix == ".py" and path.is_relative_to(project.resolve()) and not installed:
                yield name, path
