"""Where a user's modules and files lie, and which files are a library's. Nothing is imported."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

C_SUFFIXES = (".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp")
SOURCE_SUFFIXES = (*C_SUFFIXES, ".cxx", ".hh", ".hxx", ".inc", ".inl", ".ptx")
BINARY_SUFFIXES = (".so", ".pyd", ".dll", ".dylib", ".o", ".a", ".cubin", ".fatbin")
FRAMEWORKS = frozenset(
    (
        "zeroulp",
        "pytest",
        "_pytest",
        "pluggy",
        "numpy",
        "ml_dtypes",
        "numba",
        "torch",
        "triton",
        "cupy",
        "cuda",
    )
)
"""Never the user's, wherever they are installed."""

_INSTALLED = ("site-packages", "dist-packages")
_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/lib", "/usr/lib", "/usr/lib64", "/usr/include", "/usr/share")
_CACHE_VARIABLES = ("_CACHE_DIR", "_CACHE_PATH", "_CACHE_HOME", "_EXTENSIONS_DIR")
_NOT_SEARCHED = (*_INSTALLED, "build", "dist", "node_modules", "__pycache__")


def module_file(name: str, folder: Path | None = None) -> Path | None:
    """Find a module's file, in `folder` if one is given. `find_spec` alone would import its packages."""
    first, *others = name.split(".")
    try:
        spec: ModuleSpec | None = PathFinder.find_spec(first, [str(folder)]) if folder else find_spec(first)
    except ValueError:
        return None
    for part in others:
        places = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(places)) if places else None
    return Path(spec.origin).resolve() if spec and spec.origin and spec.has_location else None


def module_name(path: Path) -> str:
    """Give the name that imports a file, or an empty one if there is none."""
    parts = path.parent.parts if path.stem == "__init__" else (*path.parent.parts, path.stem)
    names = [".".join(parts[start:]) for start in range(1, len(parts))]
    return next((name for name in names if module_file(name) == path), "")


def is_test_file(path: Path) -> bool:
    return path.stem == "conftest" or path.stem.startswith("test_") or path.stem.endswith("_test")


def _installed_package(path: Path) -> Path | None:
    return next((place for place in (path, *path.parents) if place.parent.name in _INSTALLED), None)


@cache
def _installed_from_folders(site: Path) -> set[str]:
    """Name the packages that `pip install FOLDER` put into `site`, from a folder that is still there."""
    names: set[str] = set()
    for distribution in distributions(path=[str(site)]):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if "dir_info" in origin and os.path.isdir(url2pathname(urlparse(origin["url"]).path)):
            names.update(file.parts[0] for file in distribution.files or ())
    return names


def _toolkits() -> list[Path]:
    folders = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    return [Path(folder).resolve() for folder in folders if folder]


def is_library_header(name: str) -> bool:
    """Tell whether the system, CUDA or an installed package has a header of this name."""
    folders = [Path("/usr"), Path(sys.prefix), *_toolkits()]
    for site in map(Path, sys.path):
        if site.name in _INSTALLED:
            folders += [*site.glob("*/"), *site.glob("nvidia/*/")]
    return any(os.path.isfile(folder / "include" / name) for folder in folders)


def _inside(path: Path, folders: Iterable[str | Path]) -> bool:
    return any(map(path.is_relative_to, folders))


class Project:
    """The checkouts that hold a test and its kernel. `package` is the kernel's, even if it is installed."""

    def __init__(self, test: Path, package: str) -> None:
        self._package = "" if package in FRAMEWORKS else package
        self._roots: set[Path] = set()
        self._listings: dict[Path, list[Path]] = {}
        self.add_checkout_of(test)

    def add_checkout_of(self, path: Path) -> None:
        shared = (Path.home(), Path(tempfile.gettempdir()).resolve(), Path(path.anchor))
        folders = [folder for folder in path.parents if folder not in shared]
        candidates = (
            _installed_package(path),
            *(x for x in folders if (x / ".git").exists()),
            *(x for x in folders if (x / "pyproject.toml").exists() or (x / "setup.py").exists()),
            *(x for x in folders if not (x / "__init__.py").exists()),
        )
        if root := next(filter(None, candidates), None):
            self._roots.add(root)

    def owns(self, path: Path) -> bool:
        """Tell whether a file is the user's, and not Python's, the system's or a library's."""
        if package := _installed_package(path):
            return package.stem == self._package or (
                package.name in _installed_from_folders(package.parent) and package.name not in FRAMEWORKS
            )
        return not _inside(path, (*_SYSTEM, *_toolkits(), Path(os.__file__).resolve().parent))

    def holds(self, path: Path) -> bool:
        return _inside(path, self._roots)

    def is_cached(self, path: Path) -> bool:
        """Tell whether a file lies where compilers keep their products."""
        caches = [Path(x).resolve() for key, x in os.environ.items() if x and key.endswith(_CACHE_VARIABLES)]
        if _inside(path, (x for x in caches if not any(root.is_relative_to(x) for root in self._roots))):
            return True
        root = max((x for x in self._roots if path.is_relative_to(x)), default=path.anchor)
        return any(part.startswith((".", "__pycache__")) for part in path.relative_to(root).parent.parts)

    def search(self, name: str) -> list[Path]:
        """Find the checkouts' source files whose paths end with `name`."""
        ending = tuple(part for part in Path(name).parts if part != "..")
        for root in self._roots - self._listings.keys():
            listing = self._listings[root] = []
            for folder, folders, files in os.walk(root):
                folders[:] = [x for x in folders if x not in _NOT_SEARCHED and not x.startswith(".")]
                if "pyvenv.cfg" in files or "conda-meta" in folders:
                    folders.clear()
                listing += [Path(folder, file) for file in files if file.endswith((*SOURCE_SUFFIXES, ".py"))]
        found = (
            x for listing in self._listings.values() for x in listing if x.parts[-len(ending) :] == ending
        )
        return sorted({x.resolve() for x in found if x.is_file() and not self.is_cached(x)})
