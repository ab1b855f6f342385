"""Under `--zeroulp-device simulated`, `import cupy` gives the simulated one, installed or not."""

from __future__ import annotations

import sys
from functools import partial, reduce
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

import pytest

_MODULES = "cupy", "cupy.cuda", "cupy.cuda.runtime"


def replace_cupy(config: pytest.Config) -> None:
    """Until the run ends. Nothing loads before it is used, so a conftest.py can still set NumPy up."""
    earlier = {name: sys.modules[name] for name in _MODULES if name in sys.modules}
    for name in _MODULES:
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(sys.modules[name])["__getattr__"] = partial(_attribute, name)

    def restore() -> None:
        for name in _MODULES:
            sys.modules.pop(name, None)
        sys.modules.update(earlier)

    config.add_cleanup(restore)


def _attribute(module: str, name: str) -> Any:
    if name.startswith("__") and name != "__version__":
        raise AttributeError(name)
    from zeroulp.simulator.float_mode import default_mode

    with default_mode():
        cupy = import_module("zeroulp.conformance.observe.simulated.cupy")
    return reduce(getattr, [*module.split(".")[1:], name], cupy)
