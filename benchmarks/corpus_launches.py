"""A Triton launch with its code and its memory, so that the executor can repeat it on another machine."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from triton.compiler.compiler import CompiledKernel
from triton.runtime.jit import TensorWrapper

from zeroulp.conformance.observe.simulated.patches import patched
from zeroulp.simulator.ptx.cubins import Cubin

LAUNCHER_WORDS = 9
"""The grid, stream, handle, metadata and hooks that come before a kernel's arguments."""


def watching(watch):
    """Calls `watch(call, storages, launch)` in place of each launch."""
    real = vars(CompiledKernel)["run"]

    def launcher(compiled):
        launch = real.__get__(compiled)
        return lambda *words: watch(
            *described(compiled, words[:3], words[LAUNCHER_WORDS:]), lambda: launch(*words)
        )

    return patched(CompiledKernel, "run", property(launcher))


@dataclass(frozen=True)
class View:
    """A tensor in one of a launch's storages."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Call:
    kernel: str
    """With its module."""
    files: dict[str, bytes]
    """Triton's metadata, PTX and cubin, by their suffixes."""
    signature: dict[str, object]
    grid: tuple[int, ...]
    arguments: tuple[object, ...]

    def outline(self):
        """What does not depend on where the packages are installed."""
        code = Cubin.read(self.files[".cubin"]).code(self.kernel.rpartition(".")[2])
        return code, self.grid, self.arguments

    def names_in(self, storage):
        pairs = zip(self.signature, self.arguments, strict=True)
        return ", ".join(name for name, x in pairs if isinstance(x, View) and x.storage == storage)

    def launch(self, storages):
        def bound(value):
            if isinstance(value, View):
                layout = value.offset, value.shape, value.strides
                return torch.empty(0, dtype=value.dtype).set_(
                    storages[value.storage].untyped_storage(), *layout
                )
            return tuple(map(bound, value)) if isinstance(value, tuple) else value

        with tempfile.TemporaryDirectory() as folder:
            paths = {f"kernel{suffix}": Path(folder, f"kernel{suffix}") for suffix in self.files}
            for path in paths.values():
                path.write_bytes(self.files[path.suffix])
            compiled = CompiledKernel(SimpleNamespace(signature=self.signature), paths, hash="")
        compiled[self.grid](*bound(self.arguments))


def described(compiled, grid, values):
    """The `Call`, and the storages of its tensors."""
    storages = {}

    def plain(kind, value):
        if isinstance(kind, tuple):
            return tuple(plain(*pair) for pair in zip(kind, value, strict=True))
        if kind == "constexpr":
            return None
        if not kind.startswith("*"):
            return float(value) if "f" in kind else int(value)
        tensor = value.base if isinstance(value, TensorWrapper) else value
        storage = tensor.untyped_storage()
        storages.setdefault(storage.data_ptr(), storage)
        number = list(storages).index(storage.data_ptr())
        return View(number, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())

    paths = map(Path, compiled.metadata_group.values())
    signature = dict(compiled.src.signature)
    call = Call(
        f"{compiled.src.fn.fn.__module__}.{compiled.name}",
        {path.suffix: path.read_bytes() for path in paths if path.suffix in (".json", ".ptx", ".cubin")},
        signature,
        tuple(map(int, grid)),
        plain(tuple(signature.values()), tuple(values)),
    )
    return call, list(storages.values())


def contents(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).numpy().tobytes()


@dataclass(frozen=True)
class Recorded:
    """A launch on a GPU, with the contents of its storages."""

    call: Call
    before: list[bytes]
    after: list[bytes]
