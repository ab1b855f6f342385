"""The general attention model and cuDNN's preset. The dumps are an H200's, with cuDNN 9.19."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.families.attention.arrivals import possible_outputs
from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.suites import libraries
from zeroulp.simulator import InputError, attention, round_to, torch_cudnn_attention
from zeroulp.simulator.models.attention.flash_steps import Flash
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import get_oracle

DUMPS = Path(__file__).parents[2] / "data" / "dumps"
CUDNN = get_model("torch.cudnn_attention")


def inputs(heads, kv_heads, queries, keys, size=32):
    draws, shapes = Draws(keys), {"q": (heads, queries), "k": (kv_heads, keys), "v": (kv_heads, keys)}
    return {name: round_to(draws.fine_bell((1, *shape, size)), "f16") for name, shape in shapes.items()}


@pytest.mark.parametrize("name", ["sdpa_default", "sdpa_default_decode", "sdpa_f16_h2_96x200x64_full"])
def test_default_attention_is_cudnns(cli, name):
    path, mask = DUMPS / f"{name}.safetensors", f"--set=is_causal={name == 'sdpa_default'}"
    assert cli("check", path, "--model", "sdpa", mask).code == 0
    done = cli("check", path, "--model", "torch.flash_attention", mask)
    assert (done.code, "legal difference: exact if the kernel is cuDNN's" in done.out) == (1, True)


def test_identify_names_the_preset_first(cli):
    fits = cli("identify", DUMPS / "sdpa_f16_h2_96x200x64_full.safetensors", "--json").json["fits"]
    assert [fit["model"] for fit in fits if fit["recipe"] == 0] == ["torch.cudnn_attention", "attention"]


@pytest.mark.parametrize("preset", ["torch.cudnn_attention", "torch.flash_attention"])
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (9, 300), (1, 20), (1, 200), (1, 400), (1, 1100)])
def test_a_preset_is_the_general_model_with_choices(preset, queries, keys, same_bits):
    problem = get_model(preset).bind(inputs(2, 1, queries, keys), {"causal": True, "partials": True})
    choices = {name: value for name, value in vars(problem.plan.steps).items() if name != "form"}
    general = attention(**problem.inputs, **problem.params, **choices, oracle="numpy")
    for got, want in zip(general, problem.predict(get_oracle()).values(), strict=True):
        same_bits(got, want)
    np.testing.assert_allclose(general.out, problem.model.float64(**problem.inputs, causal=True), atol=2e-3)


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "keys", "block_keys", "splits"),
    [  # the kernels and grids that cuDNN 9.19 launched on an H200
        (1, 32, 8, 32, 32, 1),
        (1, 8, 8, 33, 64, 1),
        (1, 132, 132, 200, 64, 1),
        (1, 133, 133, 200, 128, 1),
        (1, 8, 8, 257, 128, 1),
        (1, 8, 8, 512, 128, 1),
        (8, 16, 8, 544, 128, 4),
        (1, 32, 32, 2043, 128, 8),
        (1, 33, 33, 2048, 128, 4),
        (1, 66, 66, 2048, 128, 2),
        (1, 67, 67, 2048, 128, 1),
        (1, 8, 1, 40000, 128, 64),
        (40, 17, 1, 4096, 128, 1),
    ],
)
def test_the_decoding_kernel_is_cudnns(batch, heads, kv_heads, keys, block_keys, splits):
    q, k = (np.broadcast_to(np.float16(0), (batch, *shape, 128)) for shape in ((heads, 1), (kv_heads, keys)))
    steps = CUDNN.plan(q, k, k).steps
    assert (steps.block_keys, steps.splits) == (block_keys, splits)


class LastWarpFirst(Flash):
    def add_warps(self, sums):
        return super().add_warps(sums[::-1])


def test_another_order_of_the_warps_fails_as_a_legal_difference():
    x = inputs(16, 1, 1, 400)
    plan = CUDNN.plan(**x, out_dtype="f32")
    with pytest.raises(zeroulp.MismatchError, match=r"legal difference.*arrive in another order"):
        zeroulp.assert_exact(replace(plan, steps=LastWarpFirst(**vars(plan.steps))).run(), "sdpa", **x)


def test_no_order_of_the_warps_excuses_an_output_on_its_own():
    x = inputs(16, 1, 1, 400)
    out = torch_cudnn_attention(**x, out_dtype="f32")
    out[..., 0] = np.nextafter(out[..., 0], np.float32(np.inf))
    with pytest.raises(zeroulp.MismatchError) as failure:
        zeroulp.assert_exact(out, "sdpa", **x)
    assert "exact if the warps" not in str(failure.value)


def test_the_suites_inputs_give_the_same_bits_in_every_order():
    cases = (case for case in libraries.cases() if case.model == CUDNN.name)
    plans = [
        plan for case in cases if (plan := CUDNN.plan(**case.inputs(), **case.params)).steps.key_warps > 1
    ]
    assert len(plans) == 3
    for plan in plans:
        for head, q in enumerate(plan.q[0]):
            k, v = plan.k[0, head // plan.group], plan.v[0, head // plan.group]
            with np.errstate(all="ignore"):
                possible = round_to(possible_outputs(plan.steps, q, k, v, plan.limits), plan.out_dtype)
            assert len({x.tobytes() for x in possible}) == 1


@pytest.mark.parametrize(
    ("model", "shape", "params", "message"),
    [
        (torch_cudnn_attention, (5, 3), {"causal": True}, "see no key"),
        (torch_cudnn_attention, (5, 300), {"splits": 2}, "only for one query"),
        (attention, (5, 300), {"block_keys": 32, "key_warps": 4}, "16 of block_keys each"),
        (attention, (5, 300), {"splits": 0}, "1 to 128"),
    ],
)
def test_bad_arguments(model, shape, params, message):
    with pytest.raises(InputError, match=message):
        model(**inputs(2, 1, *shape), **params)
