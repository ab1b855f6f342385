"""`torch.matmul` as PyTorch is called. The dumps are an H200's, with PyTorch 2.11."""

from pathlib import Path

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.conformance.observe.libraries import calls
from zeroulp.conformance.suites.libraries import opposed
from zeroulp.simulator import FORMATS, InputError, convert, round_to, torch_matmul
from zeroulp.simulator.models.matmul.cublas import recipes

DUMPS = Path(__file__).parents[2] / "data" / "dumps"
KERNELS = {
    "linear_bias_bf16_48x96x320": [],
    "bmm": [],
    "linear_ragged": ["kernel=s1688", "tile_k=32", "split_length=72"],
    "linear_unaligned_f16_100x130x250": ["kernel=s16816", "tile_k=128"],
    "tf32_torch": ["allow_tf32=true", "split_length=32"],
    "f32_torch": ["kernel=sgemm", "split_length=32"],
}


def bell(fmt, *shape):
    return round_to(Draws(shape).fine_bell(shape), fmt)


@pytest.mark.parametrize("name", KERNELS)
def test_a_dump_is_exact_with_its_kernel_and_names_it_without(cli, name):
    check = "check", DUMPS / f"{name}.safetensors", "--model", "torch.matmul"
    assert cli(*check, *(f"--set={setting}" for setting in KERNELS[name])).code == 0
    if KERNELS[name]:
        done = cli(*check, "--json")
        (result,) = done.json["results"]
        assert (done.code, result["within_rounding"]) == (1, True)
        assert any(x["legal"] and f"({', '.join(KERNELS[name])})" in x["text"] for x in result["causes"])


def test_identify_prefers_the_card_that_a_dump_names(cli):
    path = DUMPS / "linear_ragged.safetensors"
    fits = cli("identify", path, "--json").json["fits"]
    assert {fit["params"]["arch"] for fit in fits} == {"hopper"}
    assert fits[0]["params"].items() >= {"kernel": "s1688", "split_length": 72}.items()
    assert cli("identify", path, "--set", "arch=ampere").code == 0


@pytest.mark.parametrize("name", ["tf32_torch", "f32_torch"])
def test_the_general_model_points_to_cublas_for_float32(cli, name):
    done = cli("check", DUMPS / f"{name}.safetensors", "--model", "gemm")
    assert (
        f"legal difference: exact if cuBLAS picks another kernel (model torch.matmul with {KERNELS[name][0]}"
        in done.out
    )


@pytest.mark.parametrize(("dtype", "m"), [("f16", 1), ("bf16", 5), ("f32", 1)])
def test_both_forms_agree_on_cublass_kernels(dtype, m, same_bits):
    x, draws = opposed(calls.matmul(m, 19, 301, dtype, bias=True)), Draws(dtype)
    x["b"][:4] = draws.sprinkle(x["b"][:4], special_values(FORMATS[dtype]), 200)
    listed = [*recipes(m, 19, 301, x["a"].itemsize, True)]
    last_of_kind = {(p.get("kernel"), p.get("reduction")): p for p in listed[::-1]}
    outs = set()
    for params in last_of_kind.values():
        same_bits(out := torch_matmul(**x, **params), torch_matmul(**x, **params, oracle="numpy"))
        outs.add(out.tobytes())
    assert len(outs) > 5


def test_tf32_operands_go_to_the_nearest_even(same_bits):
    a = np.r_[Draws("tf32").floats((500,), -140, 127), 1 + np.arange(8, dtype=np.float32) * 2.0**-11][:, None]
    got = torch_matmul(a, np.ones((1, 1), np.float32), allow_tf32=True)
    same_bits(got, convert(a, out_dtype="tf32") + np.float32(0))


def test_batches_broadcast(same_bits):
    a, b, bias = bell("f16", 2, 1, 3, 40), bell("f16", 4, 5, 40), bell("f16", 5)
    want = np.array([[torch_matmul(x[0], y, bias) for y in b] for x in a])
    same_bits(torch_matmul(a, b, bias), want)
    same_bits(torch_matmul(a, b, bias, rows=[2], cols=[0, 4]), want[..., [2], :][..., [0, 4]])
    same_bits(torch_matmul(a, b[1], bias), want[:, 1:2])


def test_identify_finds_the_kernel_of_a_function():
    kernel = {"kernel": "xmma_buffered", "lanes": 5}
    fits = zeroulp.identify(lambda a, b: torch_matmul(a, b, **kernel), (20, 130, 160), "f32")
    assert (fits[0].model, fits.recipes) == ("torch.matmul", 1)
    assert fits[0].params.items() >= kernel.items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": bell("f32", 3, 5, 40)}, "do not broadcast"),
        ({"b": bell("f32", 2, 5, 41)}, "with one K"),
        ({"kernel": "s1688"}, "set allow_tf32"),
        ({"lanes": 4}, "lanes is only for the kernels"),
        ({"kernel": "gemvx", "lanes": 3}, "power of two"),
        ({"kernel": "xmma", "lanes": 0}, "from 1 to 1024"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments(change, message):
    with pytest.raises(InputError, match=message):
        torch_matmul(**{"a": bell("f32", 2, 3, 40), "b": bell("f32", 5, 40)} | change)
