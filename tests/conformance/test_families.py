from typing import Unpack

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.suites.hard_cases import hard_cases
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.models.coverage import EVERY_TENSOR_CORE
from zeroulp.simulator.models.matmul.family import Options, product_model, product_storage, runs_product
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.scales import dense_product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.registry import MODELS


@runs_product(EVERY_TENSOR_CORE)
def staged(a: Array, b: Array, *, stages: int = 1, arch: str = "hopper", **_: Unpack[Options]) -> Product:
    """A model that nothing else in the project knows of."""
    return dense_product(Gemm(arch=arch, promote_every=32 * stages), a, b)


STAGED = product_model("staged", staged, product_storage({"a b": ("f16",)}), searched={"stages": (1, 2, 3)})


@pytest.mark.parametrize(
    ("model", "case", "params"),
    [
        ("staged", "ragged_f16", {"stages": 3}),
        ("mx_gemm", "ragged_e2m1", {}),
        ("torch.int_mm", "ragged_int8", {}),
    ],
)
def test_a_model_gets_cases_diagnosis_trace_and_identify_from_its_family(
    cli, monkeypatch, model, case, params
):
    monkeypatch.setitem(MODELS, "staged", STAGED)
    x = hard_cases(model)[case]
    zeroulp.capture("right.safetensors", model, **x, out=(out := zeroulp.predict(model, **x, **params)))
    fit = cli("identify", "right.safetensors", "--model", model, "--json").json["fits"][0]
    assert fit["params"].items() >= params.items()

    settings = [f"--set={name}={value}" for name, value in params.items()]
    traced = cli("trace", "right.safetensors", "--at", "3,5", *settings, "--json").json
    assert (bool(traced["steps"]), traced["outputs"][0]["want"]) == (True, out[3, 5])

    short = (bits(x["a"]) * (np.arange(331) < 320)).view(x["a"].dtype)
    with pytest.raises(zeroulp.MismatchError, match="exact if the last 11 of K are dropped"):
        zeroulp.assert_exact(zeroulp.predict(model, **x | {"a": short}, **params), model, **x, **params)
