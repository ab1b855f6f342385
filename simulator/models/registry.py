"""The models by name, as captures and the command line refer to them."""

import re

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.models.attention import (
    attention,
    lmdeploy_decode_attention,
    torch_cudnn_attention,
    torch_flash_attention,
)
from zeroulp.simulator.models.elementwise import convert, sfu
from zeroulp.simulator.models.matmul import (
    deepgemm_gemm_fp8,
    gemm,
    lmdeploy_epilogue,
    lmdeploy_gemm,
    lmdeploy_gemm_fp8,
    mma,
    mx_gemm,
    sglang_gemm_int8,
    torch_int_mm,
    torch_matmul,
    torch_scaled_mm,
    triton_dot,
)
from zeroulp.simulator.models.model import Model, suggest
from zeroulp.simulator.models.quantise import lmdeploy_quantize_fp8, lmdeploy_quantize_kv, quantize

MODELS: dict[str, Model] = {
    model.name: model
    for model in (
        convert.MODEL,
        mma.MODEL,
        gemm.MODEL,
        mx_gemm.MODEL,
        quantize.MODEL,
        torch_scaled_mm.MODEL,
        torch_matmul.MODEL,
        torch_int_mm.MODEL,
        triton_dot.MODEL,
        lmdeploy_gemm_fp8.MODEL,
        deepgemm_gemm_fp8.MODEL,
        lmdeploy_decode_attention.MODEL,
        lmdeploy_quantize_kv.MODEL,
        torch_cudnn_attention.MODEL,
        torch_flash_attention.MODEL,
        attention.MODEL,
        sfu.MODEL,
        lmdeploy_gemm.MODEL,
        lmdeploy_epilogue.MODEL,
        lmdeploy_quantize_fp8.MODEL,
        sglang_gemm_int8.MODEL,
    )
}
_OTHER_NAMES = {other: model.name for model in MODELS.values() for other in model.other_names}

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
        advice = suggest(str(name), all_models(), [*all_models(), "or --model package.module:name"])
        raise InputError(f"unknown model {name!r:.60}; {advice}")
    return model
