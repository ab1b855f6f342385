"""`zeroulp.verify` of Triton kernels, against references in PyTorch."""

import contextlib
import importlib.util
import pickle
from pathlib import Path

import pytest
import safetensors

import zeroulp

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
libdevice = pytest.importorskip("triton.language.extra.libdevice")
TensorDescriptor = pytest.importorskip("triton.tools.tensor_descriptor").TensorDescriptor
F = torch.nn.functional

KERNELS = Path(__file__).parents[2] / "data" / "kernels"
CAPTURED = sorted(path.stem for path in KERNELS.glob("*.py") if not path.name.startswith("cuda_"))
N = 256


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def normal(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape or (4, N), generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize("name", CAPTURED)
def test_a_captured_kernel_is_right_and_each_of_its_bugs_wrong(name, tmp_path):
    with safetensors.safe_open(KERNELS / f"{name}.safetensors", "pt") as file:
        inputs = {key[3:]: file.get_tensor(key) for key in file.keys() if key.startswith("in.")}  # noqa: SIM118
    module, text = imported(KERNELS / f"{name}.py"), (KERNELS / f"{name}.py").read_text()

    def variant(label, old, new):
        (path := tmp_path / f"{label.replace('-', '_')}.py").write_text(text.replace(old, new, 1))
        return imported(path).run

    verdict = zeroulp.verify(module.run, module.reference, **inputs)
    assert verdict.residual <= verdict.bound < 1e-9 < verdict.rounding_error
    for label, edit in module.BUGS.items():
        with pytest.raises(zeroulp.MismatchError, match="beyond the bound"):
            zeroulp.verify(variant(label, *edit), module.reference, **inputs)
    for label, (old, new) in getattr(module, "SLOPPY", {}).items():
        lines = zeroulp.verify(variant(label, old, new), module.reference, **inputs).rounding
        assert lines[0].text == new
        assert sum(line.share for line in lines) == pytest.approx(1, abs=0.01)


@triton.jit
def by_rows(x, y, function: tl.constexpr, n: tl.constexpr):
    i = tl.program_id(0) * n + tl.arange(0, n)
    tl.store(y + i, function(tl.load(x + i).to(tl.float32)))


def rows(function, dtype=None):
    def launch(x):
        y = torch.empty_like(x, dtype=dtype)
        by_rows[(len(x),)](x, y, function, x.shape[1])
        return y

    return launch


@triton.jit
def third(x):
    return x / 3


@triton.jit
def square(x):
    return x * x


@triton.jit
def gelu(x):
    return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


@triton.jit
def mish(x):
    return x * libdevice.tanh(tl.log(1 + tl.exp(x)))


@triton.jit
def turns(x):
    return tl.sin(x * 3000.1) + tl.cos(x * 100000.1)


@triton.jit
def threshold(x):
    return tl.where((x / 3).to(tl.bfloat16) > (x * x).to(tl.bfloat16), x, 0)


@triton.jit
def fixed_threshold(x):
    return tl.where((x / 3).to(tl.bfloat16) > 0.125, x, 0)


@triton.jit
def distance(x):
    return tl.abs((x / 3).to(tl.bfloat16).to(tl.float32) - 0.25)


@triton.jit
def in_bf16(x):
    return x.to(tl.bfloat16) * x.to(tl.bfloat16) + 1


@triton.jit
def running_sum(x):
    return tl.cumsum(x / 3, 0)


@triton.jit
def fake_int8(x):
    return libdevice.rint(x * 20.1) / 20.1


@triton.jit
def masked(x):
    return tl.where(x > 0, x / 3, -1e30)


CORRECT = {
    "gelu": (gelu, F.gelu),
    "mish": (mish, F.mish),
    "turns": (turns, lambda x: (x * 3000.1).sin() + (x * 100000.1).cos()),
    "threshold": (threshold, lambda x: torch.where(x / 3 > x * x, x, 0)),
    "distance": (distance, lambda x: (x / 3 - 0.25).abs()),
    "in_bf16": (in_bf16, lambda x: x * x + 1),
    "running_sum": (running_sum, lambda x: (x / 3).cumsum(1)),
    "fake_int8": (fake_int8, lambda x: (x * 20.1).round() / 20.1),
    "masked": (masked, lambda x: torch.where(x > 0, x / 3, -1e30)),
}


@pytest.mark.parametrize(("function", "reference"), CORRECT.values(), ids=CORRECT)
def test_what_is_correct_is_right_and_a_hair_off_is_wrong(function, reference):
    x = normal(8, N, dtype=torch.float32)
    assert zeroulp.verify(rows(function), lambda x: reference(x), x=x).status == "right"
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.verify(rows(function), lambda x: reference(x) + 2e-5, x=x)


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: (x.float() / 3).to(torch.bfloat16),
        lambda x: x * (torch.ones(N, dtype=torch.float32) / 3),
        lambda x: x * (torch.ones(N, device="cuda") / 3),
    ],
)
def test_a_reference_that_names_narrow_types_still_runs_in_float64(reference):
    assert zeroulp.verify(rows(third), reference, x=normal()).residual < 1e-15
    assert torch.get_default_dtype() == torch.float32


@triton.jit
def through_integers(x):
    return ((x / 3).to(tl.int32, bitcast=True) * 3 - (x / 3).to(tl.int32, bitcast=True) * 2 >> 1 << 1).to(
        tl.float32, bitcast=True
    )


@triton.jit
def branch(x):
    if tl.max((x / 3).to(tl.bfloat16), 0) > 0.3335:
        tl.debug_barrier()
        x += 1
    return x


@triton.jit
def fake_fp8(x):
    return (x * 7).to(tl.float8e4nv).to(tl.float32) / 7


@triton.jit
def underflows(x):
    return (x * 1e-12).to(tl.float16).to(tl.float32)


TABLE = torch.ones(N) / 3
UNDECIDED = {
    "cannot follow": (through_integers, lambda x: x / 3),
    "rounds to a whole number": (fake_int8, lambda x: x),
    "quantises a value that is used again": (
        fake_fp8,
        lambda x: (x * 5).to(torch.float8_e4m3fn).double() / 5,
    ),
    "rounding moves it by 100%": (underflows, lambda x: x * 1e-12),
    "a rounded tensor that the kernel does not": (square, lambda x: x * x * TABLE * 3),
    "limits of float64": (third, lambda x: x / 3 + torch.finfo(x.dtype).eps ** 0.5),
    "random numbers": (third, lambda x: F.dropout(x / 3)),
    "the reference is NaN": (third, lambda x: torch.where(x > 1, torch.nan, x / 3)),
}


@pytest.mark.parametrize("words", UNDECIDED)
def test_it_says_why_it_cannot_tell(words):
    function, reference = UNDECIDED[words]
    with pytest.raises(zeroulp.Undecided, match=words) as caught:
        zeroulp.verify(rows(function), reference, x=normal(dtype=torch.float32))
    assert not isinstance(caught.value, zeroulp.MismatchError)
    assert pickle.loads(pickle.dumps(caught.value)).result["status"] == "undecided"


def test_a_branch_that_the_shadows_would_not_take_is_named():
    with pytest.raises(zeroulp.Undecided, match=r"other way at .*test_verify_triton.py:\d+"):
        zeroulp.verify(rows(branch), lambda x: x + ((x / 3).max() > 0.3335), x=torch.ones(1, N))


def test_a_threshold_that_the_compiler_moves_is_no_fault():
    x = torch.linspace(0.37, 0.38, N)[None]
    with contextlib.suppress(zeroulp.Undecided):
        zeroulp.verify(rows(fixed_threshold), lambda x: torch.where(x / 3 > 0.125, x, 0), x=x)
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.verify(rows(fixed_threshold), lambda x: torch.where(x / 3 > 0.2, x, 0), x=x + 0.1)


def test_an_overflow_is_wrong_though_the_shadows_agree():
    with pytest.raises(zeroulp.MismatchError, match=r"not finite: out\[\d, \d+\] is inf"):
        zeroulp.verify(rows(square), lambda x: x * x, x=normal(dtype=torch.float16) * 200)


@triton.jit
def norm_in_f16(x):
    squares = x.to(tl.float16) * x.to(tl.float16)
    return x * tl.rsqrt(tl.sum(squares.to(tl.float32), 0))


@triton.jit
def sigmoid_in_f16(x):
    return 1 / (1 + tl.exp(-x).to(tl.float16).to(tl.float32))


@pytest.mark.parametrize(
    "launch",
    [rows(norm_in_f16), lambda x: rows(third)(x) * 3 * (x * x).float().sum(1, keepdim=True).rsqrt()],
    ids=["kernel", "pytorch"],
)
def test_an_overflow_that_ends_in_a_finite_output_is_no_pass(launch):
    x = normal(32, N, dtype=torch.float16)
    assert zeroulp.verify(launch, lambda x: F.normalize(x), x=x).status == "right"
    x[5, 7] = 300
    with pytest.raises(zeroulp.Undecided, match=r"overflows at .*triton.py:\d+.* spoils out \(only row 5"):
        zeroulp.verify(launch, lambda x: F.normalize(x), x=x)


def test_an_overflow_that_leaves_no_trace_is_no_fault():
    x = normal(dtype=torch.float16) * 50
    assert zeroulp.verify(rows(sigmoid_in_f16), lambda x: x.sigmoid(), x=x).status == "right"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
@pytest.mark.parametrize("value", [0, -1])
def test_an_output_that_was_never_written_is_wrong(dtype, value):
    def launch(x):
        y = torch.empty_like(x, dtype=dtype)
        by_rows[(len(x) - 1,)](x, y, third, N)
        return y

    with pytest.raises(
        zeroulp.MismatchError, match=r"256 elements are never written(.|\n)*the last row \(3\)"
    ):
        zeroulp.verify(launch, lambda x: x / 3, x=torch.full((4, N), 3.0 * value))


def test_shadows_follow_through_launches_and_the_operations_between():
    def launch(x, w):
        hidden = (rows(third)(x) * w).T.contiguous().T[:2].softmax(1).to(torch.float16).contiguous()
        hidden.mul_(1.1)
        return {"y": rows(gelu)(hidden).sum(0), "top": hidden.argmax(1)}

    def reference(x, w):
        hidden = (x / 3 * w)[:2].softmax(1) * 1.1
        return {"y": F.gelu(hidden).sum(0), "top": hidden.argmax(1)}

    verdict = zeroulp.verify(launch, reference, x=normal(), w=normal(N, seed=1))
    assert len(verdict.launches) == 2
    assert "hidden.mul_(1.1)" in [line.text for line in verdict.rounding]


@torch.library.custom_op("zeroulp_tests::third", mutates_args=())
def third_op(x: torch.Tensor) -> torch.Tensor:
    return rows(third)(x * 1.1) * 1.2


def test_shadows_follow_into_a_custom_operator():
    assert zeroulp.verify(third_op, lambda x: x * 1.1 / 3 * 1.2, x=normal()).residual < 1e-15


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x, slope):
        context.save_for_backward(x)
        context.slope = slope
        return rows(square)(x)

    @staticmethod
    def backward(context, gradient):
        return rows(third)(context.saved_tensors[0]) * context.slope * gradient, None


def with_gradient(function):
    def run(x, dy):
        (y := function(x)).backward(dy)
        return y, x.grad

    return run


def test_a_backward_pass():
    inputs, reference = {"x": normal().requires_grad_(), "dy": normal(seed=1)}, with_gradient(torch.square)
    assert zeroulp.verify(with_gradient(lambda x: Square.apply(x, 6)), reference, **inputs).status == "right"
    with pytest.raises(zeroulp.MismatchError, match=r"worst: out\[1\]"):
        zeroulp.verify(with_gradient(lambda x: Square.apply(x, 6.001)), reference, **inputs)
    assert inputs["x"].grad is None


def in_place(x):
    by_rows[(len(x),)](x, x, third, N)


def test_what_the_reference_changes_in_place_is_compared_and_the_callers_tensor_kept():
    x = normal()
    assert list(zeroulp.verify(in_place, lambda x: x.div_(3).shape and None, x=x).outputs) == ["the input x"]
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.verify(in_place, lambda x: x.div_(2).shape and None, x=x)
    assert torch.equal(x, normal())


def test_an_input_that_only_the_kernel_changes_gets_a_remark():
    verdict = zeroulp.verify(lambda x: in_place(x) or x.clone(), lambda x: x / 3, x=normal())
    assert "overwrote its input x" in verdict.summary()


def test_inputs_keep_their_strides():
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.verify(rows(third), lambda x: x / 3, x=normal(4, 2 * N)[:, :N])


@triton.jit
def to_int8(x):
    return libdevice.rint(x * (127 / tl.max(tl.abs(x), 0)))


@triton.jit
def cut_to_int8(x):
    return x * (127 / tl.max(tl.abs(x), 0))


def test_codes_are_judged_by_the_value_before_their_rounding():
    def reference(x, top=127):
        return x * (top / x.abs().amax(1, keepdim=True))

    assert zeroulp.verify(rows(to_int8, torch.int8), reference, x=normal()).status == "right"
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.verify(rows(to_int8, torch.int8), lambda x: reference(x, 128), x=normal())
    with pytest.raises(zeroulp.Undecided, match="not the integer nearest"):
        zeroulp.verify(rows(cut_to_int8, torch.int8), reference, x=normal())


def test_codes_that_hang_on_a_constants_last_digit_get_advice_that_helps():
    x = torch.arange(N, dtype=torch.float32)[None]
    with pytest.raises(zeroulp.Undecided, match="leave the codes unrounded"):
        zeroulp.verify(rows(tenths, torch.int32), lambda x: (x * 0.1).add(1e-12).round().int(), x=x)


@triton.jit
def tenths(x):
    return libdevice.rint(x * 0.1)


@triton.jit
def is_positive(x):
    return x > 0


def test_a_truth_value_is_no_code_for_a_probability():
    assert zeroulp.verify(rows(is_positive, torch.bool), lambda x: (x > 0).double(), x=normal()).residual == 0
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.verify(rows(is_positive, torch.bool), lambda x: x.sigmoid(), x=normal())


def test_integers_that_rounding_changes_get_a_remark():
    x = torch.arange(2 * N).view(2, N)
    verdict = zeroulp.verify(lambda x: rows(tenths)(x * 10).bfloat16().long(), lambda x: x, x=x)
    assert "rounding changes 128 of the integers in out, by up to 1" in verdict.remarks


@triton.jit
def smoothed_labels(x):
    return tl.where(tl.arange(0, x.shape[0]) == 3, 0.9, 0.1 / 255)


@triton.jit
def filled(x):
    return tl.full(x.shape, 0.1, tl.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("function", "values"),
    [(smoothed_labels, [0.1 / 255] * 3 + [0.9] + [0.1 / 255] * (N - 4)), (filled, [0.1] * N)],
    ids=["selected", "filled"],
)
def test_a_constant_that_is_stored_and_used_again_is_no_fault(function, values, dtype):
    def launch(x):
        return rows(function)(x) * x

    with pytest.raises(zeroulp.Undecided, match=r"triton.py:\d+ stores a rounded constant"):
        zeroulp.verify(launch, lambda x: torch.tensor(values) * x, x=normal(dtype=dtype))
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.verify(launch, lambda x: torch.tensor(values) * x * 1.5, x=normal(dtype=dtype))


@triton.jit
def nucleus(x):
    return tl.where(tl.cumsum(x / tl.sum(x, 0), 0) <= 1, x, 0)


def test_a_comparison_that_float64s_noise_decides_is_no_fault():
    def reference(x):
        return torch.where((x / x.sum(1, keepdim=True)).cumsum(1) <= 1, x, 0)

    x = normal(32, N, dtype=torch.float32).abs()
    with pytest.raises(zeroulp.Undecided, match="equal but for float64's own noise"):
        zeroulp.verify(rows(nucleus), reference, x=x)
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.verify(rows(nucleus), lambda x: reference(x) * 1.0001, x=x)


@triton.jit
def split_product(a, b, c, n: tl.constexpr):
    i, k = tl.arange(0, n), tl.program_id(0) * n
    part = tl.dot(a.load([0, k]) * 3, b.load([k, 0]))
    tl.atomic_add(c + i[:, None] * n + i[None, :], part / 3)


def test_shadows_follow_through_tma_and_atomics():
    def launch(a, b):
        c = torch.zeros(64, 64, dtype=torch.float32)
        maps = (TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, b / 7))
        split_product[(4,)](*maps, c, 64)
        return c

    inputs = {"a": normal(64, 256), "b": normal(256, 64, seed=1)}
    assert zeroulp.verify(launch, lambda a, b: a @ b / 7, **inputs).residual < 1e-14


@pytest.mark.parametrize(
    ("kernel", "reference", "words"),
    [
        (lambda x: x / 3, lambda x: x / 3, "launched nothing"),
        (in_place, lambda x: x / 3, "the kernel returned nothing"),
        (lambda x: x / 3, rows(third), "the reference launches by_rows"),
        (rows(third), lambda x: (x / 3, x), r"kernel gives out, but the reference gives out\[0\], out\[1\]"),
        (rows(third), lambda x: x[0] / 3, r"shape \(4, 256\), but the reference's has \(256,\)"),
        (by_rows, lambda x: x, "give a function"),
    ],
)
def test_a_call_that_cannot_be_judged_is_refused(kernel, reference, words):
    with pytest.raises(zeroulp.InputError, match=words):
        zeroulp.verify(kernel, reference, x=normal())


def test_live_launches_give_the_simulated_bits(cupy):
    x = normal().cuda()
    assert (
        "2 of 2 launches also ran"
        in zeroulp.verify(lambda x: rows(gelu)(rows(third)(x)), lambda x: F.gelu(x / 3), x=x).summary()
    )

    def launch(a, b):
        maps = (TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, b))
        split_product[(1,)](*maps, c := torch.zeros(64, 64, device="cuda"), 64)
        return c

    inputs = {"a": normal(64, 64), "b": normal(64, 64, seed=1)}
    assert "1 of 1 launches also ran" in zeroulp.verify(launch, lambda a, b: a @ b, **inputs).summary()
