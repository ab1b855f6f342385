"""What libraries do round their kernels, and in their references, is no fault of a kernel."""

import pytest

import zeroulp

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
libdevice = pytest.importorskip("triton.language.extra.libdevice")
F = torch.nn.functional

N = 256
X = torch.randn(4, N, generator=torch.Generator().manual_seed(0))
LOG2_E, LOG2_E_OF_FLOAT32 = 1.4426950408889634, 1.4426950216
TABLE = X / 3


@triton.jit
def times(x, y, factor, n: tl.constexpr):
    i = tl.program_id(0) * n + tl.arange(0, n)
    tl.store(y + i, tl.load(x + i) * factor)


def scaled(x, factor=0.3, dtype=None, kernel=times):
    kernel[(len(x),)](x, y := torch.empty_like(x, dtype=dtype), factor, N)
    return y


def status_of(kernel, reference):
    try:
        return zeroulp.verify(kernel, reference, x=X).status
    except zeroulp.MismatchError:
        return "wrong"
    except zeroulp.Undecided as error:
        return str(error)


def test_inside_simulate_an_output_on_the_device_keeps_its_shadows():
    with zeroulp.simulate():
        verdict = zeroulp.verify(lambda x: scaled(x.cuda()), lambda x: x * 0.3, x=X.cuda())
    assert verdict.residual < 1e-15


@pytest.mark.parametrize("launch", [scaled, lambda x, factor: scaled(x * factor, 1.0)])
def test_a_number_needs_only_the_digits_of_a_float32(launch):
    assert status_of(lambda x: launch(x, LOG2_E_OF_FLOAT32), lambda x: x * LOG2_E) == "right"
    assert status_of(lambda x: launch(x, 1.442696), lambda x: x * LOG2_E) == "wrong"
    assert status_of(lambda x: launch(x, 1.44269504 / 128**0.5), lambda x: x * LOG2_E / 128**0.5) == "right"


@pytest.mark.parametrize("factor", [0.3, 128**-0.5, LOG2_E, 7**0.3])
def test_a_number_with_all_its_digits_does_not_widen_the_bound(factor):
    assert status_of(lambda x: scaled(x, factor), lambda x: x * factor * (1 + 1e-11)) == "wrong"


@triton.jit
def tanh_in_a_loop(x, y, rows, n: tl.constexpr):
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        i = row * n + tl.arange(0, n)
        t = libdevice.tanh(tl.load(x + i) * 0.3)
        tl.store(y + i, 1 - t * t)


def test_a_function_is_known_where_its_branches_join_earlier_in_the_text():
    def launch(x):
        tanh_in_a_loop[(2,)](x, y := torch.empty_like(x), len(x), N)
        return y

    assert zeroulp.verify(launch, lambda x: (x * 0.3).cosh() ** -2, x=X).residual < 1e-14


@pytest.mark.filterwarnings("ignore::zeroulp.UncertainBitsWarning")
@pytest.mark.parametrize(
    "launch",
    [
        lambda x: scaled(x, kernel=torch.library.wrap_triton(times)),
        lambda x: torch.compile(lambda x: scaled(x * 1.1) / 1.1, backend="eager")(x),
    ],
    ids=["wrap_triton", "compile"],
)
def test_shadows_follow_through_what_is_meant_for_torch_compile(launch):
    assert zeroulp.verify(launch, lambda x: x * 0.3, x=X).residual < 1e-15


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        (lambda x: scaled(TABLE, 0.5), "a rounded tensor that the reference does not"),
        (lambda x: scaled(x * torch.tensor(1 / 3), 0.5), "a rounded tensor that the reference does not"),
        (lambda x: torch.tensor(scaled(x / 3, 0.5).tolist()), "cannot follow"),
        (lambda x: scaled(x / 3, 1.0).numpy() / 2, "cannot follow"),
        (lambda x: scaled(x, (torch.ones(1) / 6).item()), "right"),
        (lambda x: scaled(x, (torch.ones(1, dtype=torch.bfloat16) / 6).item()), "cannot follow"),
    ],
)
def test_a_value_that_comes_with_no_shadow_is_no_fault(launch, words):
    assert words in status_of(launch, lambda x: x / 6)


def test_such_values_excuse_no_real_mistake():
    assert status_of(lambda x: scaled(TABLE, 0.5), lambda x: x / 6.001) == "wrong"
    assert status_of(lambda x: scaled(TABLE, 0.5), lambda x: TABLE * 0.5000001) == "wrong"
    assert status_of(lambda x: scaled(x / 3, 0.5).numpy(), lambda x: x / 6.000001) == "wrong"
    assert status_of(lambda x: scaled(x, 0.5) + torch.zeros_like(TABLE), lambda x: x * 0.5000001) == "wrong"
    assert status_of(lambda x: scaled(x, 0.5), lambda x: x * 0.5000001 + TABLE.new_zeros(1)) == "wrong"


def test_a_reference_may_make_narrow_tensors_of_numbers():
    assert status_of(scaled, lambda x: x * x.new_tensor([0.3], dtype=torch.float32)) == "right"


def test_an_epsilon_that_is_left_to_the_type_is_named():
    def launch(x):
        return F.rms_norm(scaled(x, 0.01), [N])

    assert "limits of float64" in status_of(launch, lambda x: F.rms_norm(x / 100, [N]))
    assert status_of(launch, lambda x: F.rms_norm(x / 100, [N], eps=2**-23)) == "right"


def test_a_reference_may_move_its_codes_but_not_compute_with_them():
    def by_halves(x):
        codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        codes[:2], codes[2:] = (x[:2] * 0.3).to(codes.dtype), x[2:] * 0.3
        return torch.cat([codes[:1], codes[1:]])

    def launch(x):
        return scaled(x, dtype=torch.float8_e4m3fn)

    assert status_of(launch, by_halves) == "right"
    assert "quantises a value that is used again" in status_of(launch, lambda x: by_halves(x).float() * 1)


def test_an_error_of_the_reference_says_whose_it_is():
    with pytest.raises(ZeroDivisionError) as caught:
        zeroulp.verify(scaled, lambda x: 1 / 0, x=X)
    assert "float64" in caught.value.__notes__[0]
