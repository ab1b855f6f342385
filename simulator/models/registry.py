"""The models by name, as captures and the command line refer to them."""

import difflib
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.attention.hazards import attention_hazards, quantiser_hazards
from zeroulp.simulator.models.attention.lmdeploy_decode_attention import (
    lmdeploy_decode_attention,
    lmdeploy_decode_attention_float64,
)
from zeroulp.simulator.models.attention.torch_flash_attention import (
    torch_flash_attention,
    torch_flash_attention_float64,
)
from zeroulp.simulator.models.coverage import USERS_OWN, Coverage
from zeroulp.simulator.models.elementwise.convert import convert, convert_float64
from zeroulp.simulator.models.elementwise.sfu import sfu, sfu_float64
from zeroulp.simulator.models.matmul.gemm import gemm, gemm_float64
from zeroulp.simulator.models.matmul.lmdeploy_epilogue import lmdeploy_epilogue, lmdeploy_epilogue_float64
from zeroulp.simulator.models.matmul.lmdeploy_gemm import lmdeploy_gemm, lmdeploy_gemm_float64
from zeroulp.simulator.models.matmul.lmdeploy_gemm_fp8 import lmdeploy_gemm_fp8, lmdeploy_gemm_fp8_float64
from zeroulp.simulator.models.matmul.mma import mma, mma_float64
from zeroulp.simulator.models.matmul.mx_gemm import mx_gemm, mx_gemm_float64
from zeroulp.simulator.models.matmul.sglang_gemm_int8 import sglang_gemm_int8, sglang_gemm_int8_float64
from zeroulp.simulator.models.matmul.torch_matmul import torch_int_mm, torch_matmul
from zeroulp.simulator.models.matmul.torch_scaled_mm import torch_scaled_mm, torch_scaled_mm_hazards
from zeroulp.simulator.models.matmul.triton_dot import triton_dot
from zeroulp.simulator.models.matrices import Selection
from zeroulp.simulator.models.parameters import Parameter, parameters_of
from zeroulp.simulator.models.quantise.lmdeploy_quantize_fp8 import (
    lmdeploy_quantize_fp8,
    lmdeploy_quantize_fp8_float64,
)
from zeroulp.simulator.models.quantise.lmdeploy_quantize_kv import (
    lmdeploy_quantize_kv,
    lmdeploy_quantize_kv_float64,
)
from zeroulp.simulator.models.storage import catalogue
from zeroulp.simulator.models.storage.logical import restore, storage_settings
from zeroulp.simulator.models.storage.records import Restored, Storage
from zeroulp.simulator.oracles import Oracle

Outline = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]
"""Each output's shape and type."""


def outline_of(outputs: Mapping[str, Array]) -> Outline:
    return {name: (x.shape, x.dtype) for name, x in outputs.items()}


@dataclass(frozen=True)
class Model:
    """A function whose positional arguments are tensors, and whose keyword-only ones are parameters."""

    name: str
    function: Callable[..., Any]
    float64: Callable[..., Array] | None = None
    """The first output without its roundings, from the same arguments."""
    outputs: tuple[str, ...] = ("out",)
    on_request: tuple[str, ...] = ()
    """Further outputs, which the parameter `partials` asks for."""
    hazards: Callable[..., list[str]] = lambda **_: []
    """Warnings about inputs that meet a known weakness of the kernel, from the same arguments."""
    storage: Storage = field(default_factory=Storage)
    """What lets its tensors be read when they are not in logical form."""
    read_only_with: Mapping[str, str] = field(default_factory=dict)
    """Optional inputs that go unread unless a parameter is given, each with that parameter."""

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").partition("\n")[0]

    @property
    def architectures(self) -> Coverage:
        """Those that its function was `checked` for."""
        return getattr(self.function, "architectures", USERS_OWN)

    @cached_property
    def inputs(self) -> dict[str, bool]:
        """Each input tensor's name, and whether it is required."""
        arguments = inspect.signature(self.function).parameters.values()
        return {p.name: p.default is p.empty for p in arguments if p.kind is p.POSITIONAL_OR_KEYWORD}

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Its own, and the settings that are needed most."""
        usual = {name: x for name, x in self.settings.items() if name in ("a_dtype", "b_dtype", "b_layout")}
        return {**parameters_of(self.function), **usual}

    @cached_property
    def settings(self) -> dict[str, Parameter]:
        """The parameters that say how tensors are stored and not what is computed."""
        found = storage_settings([*self.inputs, *self.all_outputs], self.storage)
        return {name: setting for name, setting in found.items() if name not in parameters_of(self.function)}

    @property
    def all_outputs(self) -> tuple[str, ...]:
        return self.outputs + self.on_request

    def takes(self, option: str) -> bool:
        return option in inspect.signature(self.function).parameters

    def require_inputs(self, names: Collection[str]) -> None:
        if missing := [name for name, required in self.inputs.items() if required and name not in names]:
            given = ", ".join(list(names)[:8]) or "none"
            raise InputError(
                f"model {self.name} needs the tensor {' and '.join(missing)}; it got {given:.200}"
            )

    def bind(self, tensors: Mapping[str, Any], params: Mapping[str, Any]) -> "Problem":
        state = self.restore({name: x for name, x in tensors.items() if name not in self.all_outputs}, params)
        return Problem(self, state.tensors, state.params)

    @in_default_mode
    def restore(self, tensors: Mapping[str, Any], params: Mapping[str, Any]) -> Restored:
        """Check the names and the parameters, and bring the tensors into logical form.

        The type of `out` stands in for a missing `out_dtype`.
        """
        rules = self.parameters | self.settings
        for name in params:
            if name not in rules:
                known = _suggest(name, [*rules, *self.inputs], self.parameters)
                raise InputError(f"model {self.name} has no parameter {name!r:.60}; {known}")
        values, settings = (
            {
                name: kind[name].check(value)
                for name, value in params.items()
                if name in kind and value is not None
            }
            for kind in (parameters_of(self.function), self.settings)
        )
        self.require_inputs(tensors)
        used = {
            name: np.asarray(tensors[name]) for name in (*self.inputs, *self.all_outputs) if name in tensors
        }
        state = restore(Restored(used, values, settings), self.storage, self.parameters.get("out_dtype"))
        for name, parameter in self.parameters.items():
            if parameter.default is inspect.Parameter.empty and name not in values:
                raise InputError(f"model {self.name} needs the parameter {name}: {parameter.rule}")
        return state


@dataclass(frozen=True)
class Problem:
    """A model with its inputs and parameters."""

    model: Model
    inputs: Mapping[str, Array]
    params: Mapping[str, Any]

    @in_default_mode
    def predict(self, oracle: Oracle, rows: Selection = None, cols: Selection = None) -> dict[str, Array]:
        if self.model.name not in MODELS:  # there each `chain` would report the whole work as done
            oracle = replace(oracle, on_progress=lambda fraction: None)
        options: dict[str, Any] = {"oracle": oracle} if self.model.takes("oracle") else {}
        if rows is not None or cols is not None:
            if not self.model.takes("rows"):
                raise InputError(f"model {self.model.name} has no rows or columns to choose; leave them out")
            options |= {name: x for name, x in (("rows", rows), ("cols", cols)) if x is not None}
        result = self.model.function(**self.inputs, **self.params, **options)
        values = result if isinstance(result, tuple) else (result,)
        names = getattr(result, "_fields", self.model.outputs)
        if len(values) != len(names) or not all(isinstance(x, np.ndarray) for x in values):
            raise InputError(f"model {self.model.name} must return a NumPy array for {' and '.join(names)}")
        return dict(zip(names, values, strict=True))

    def outline(self, oracle: Oracle) -> Outline:
        """It checks all the inputs, and computes as little as it can."""
        if not self.model.takes("rows"):
            return outline_of(self.predict(oracle))
        no_rows, no_cols = self.predict(oracle, rows=[])["out"], self.predict(oracle, cols=[])["out"]
        return {"out": ((*no_cols.shape[:-1], no_rows.shape[-1]), no_rows.dtype)}


MODELS = {
    model.name: model
    for model in (
        Model("convert", convert, convert_float64),
        Model("mma", mma, mma_float64, storage=catalogue.MMA),
        Model("gemm", gemm, gemm_float64, storage=catalogue.GEMM),
        Model("mx_gemm", mx_gemm, mx_gemm_float64, storage=catalogue.MX_GEMM),
        Model(
            "torch.scaled_mm",
            torch_scaled_mm,
            gemm_float64,
            hazards=torch_scaled_mm_hazards,
            storage=catalogue.SCALED_MM,
        ),
        Model("torch.matmul", torch_matmul, gemm_float64, storage=catalogue.MATMUL),
        Model("torch.int_mm", torch_int_mm, storage=catalogue.INT_MM),
        Model("triton.dot", triton_dot, gemm_float64, storage=catalogue.TRITON_DOT),
        Model("lmdeploy.gemm_fp8", lmdeploy_gemm_fp8, lmdeploy_gemm_fp8_float64, storage=catalogue.GEMM_FP8),
        Model(
            "lmdeploy.decode_attention",
            lmdeploy_decode_attention,
            lmdeploy_decode_attention_float64,
            on_request=("partial_o", "partial_m", "partial_l"),
            hazards=attention_hazards,
            storage=catalogue.DECODE,
        ),
        Model(
            "lmdeploy.quantize_kv",
            lmdeploy_quantize_kv,
            lmdeploy_quantize_kv_float64,
            ("out", "out_scale", "out_zero"),
            hazards=quantiser_hazards,
            storage=catalogue.QUANTIZE_KV,
        ),
        Model(
            "torch.flash_attention",
            torch_flash_attention,
            torch_flash_attention_float64,
            on_request=("out_lse",),
            storage=catalogue.FLASH,
        ),
        Model("sfu", sfu, sfu_float64),
        Model(
            "lmdeploy.gemm",
            lmdeploy_gemm,
            lmdeploy_gemm_float64,
            storage=catalogue.SPLIT_K,
            read_only_with={"c": "beta"},
        ),
        Model(
            "lmdeploy.epilogue",
            lmdeploy_epilogue,
            lmdeploy_epilogue_float64,
            storage=catalogue.EPILOGUE,
            read_only_with={"c": "beta"},
        ),
        Model(
            "lmdeploy.quantize_fp8",
            lmdeploy_quantize_fp8,
            lmdeploy_quantize_fp8_float64,
            ("out", "out_scale"),
            storage=catalogue.QUANTIZE_FP8,
        ),
        Model("sglang.gemm_int8", sglang_gemm_int8, sglang_gemm_int8_float64, storage=catalogue.GEMM_INT8),
    )
}

_OTHER_NAMES = {
    "torch.mm": "torch.matmul",
    "torch.ops.aten._scaled_mm": "torch.scaled_mm",
    "torch.ops.aten._int_mm": "torch.int_mm",
    "tl.dot": "triton.dot",
    "triton.language.dot": "triton.dot",
}

OWN_MODELS: dict[str, Model] = {}
"""Users' models, under their names and under the references that they were imported by."""


def register_model(model: Model) -> Model:
    """Make a user's model known by its name. It replaces an earlier one of theirs with that name."""
    if MODELS.get(model.name) is model:
        return model
    if model.name in MODELS or not re.fullmatch(r"[\w.-]+", model.name):
        raise InputError(f"a model cannot be named {model.name!r:.60}; use a new name such as mylab.gemm")
    if model.outputs[:1] != ("out",):
        raise InputError(f"the outputs of model {model.name} must be a tuple that begins with 'out'")
    if "b" in model.inputs and "a" not in model.inputs:
        raise InputError(f"model {model.name} has b but no a; those names are for a product's operands")
    if model.takes("rows") != model.takes("cols"):
        raise InputError(f"model {model.name} must take both rows and cols, or neither")
    try:
        all(parameter.rule for parameter in model.parameters.values())
    except (KeyError, NameError):
        raise InputError(
            f"annotate each keyword-only argument of model {model.name} as bool, int, float, str or a Literal"
        ) from None
    OWN_MODELS[model.name] = model
    return model


def all_models() -> dict[str, Model]:
    return MODELS | {model.name: model for model in OWN_MODELS.values()}


def find_model(name: object) -> Model | None:
    """The model with this name, or the only one whose name differs in no more than case and separators."""
    known = OWN_MODELS | MODELS
    if not isinstance(name, str):
        return None
    if name in known:
        return known[name]
    wanted = _letters(_OTHER_NAMES.get(name.strip().lower(), name))
    fitting = {model.name: model for key, model in known.items() if _letters(key) == wanted}
    return fitting.popitem()[1] if len(fitting) == 1 else None


def _letters(name: str) -> str:
    return re.sub(r"[\s._-]", "", name.lower())


def get_model(name: str) -> Model:
    """As `find_model`, but an unknown name is an error. It never imports, so a file may give the name."""
    if (model := find_model(name)) is None:
        advice = _suggest(str(name), all_models(), [*all_models(), "or --model package.module:name"])
        raise InputError(f"unknown model {name!r:.60}; {advice}")
    return model


def _suggest(wrong: str, candidates: Iterable[str], listed: Iterable[str]) -> str:
    close = [name for name in difflib.get_close_matches(wrong, candidates, 1, 0.75) if name != wrong]
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(listed)}"
