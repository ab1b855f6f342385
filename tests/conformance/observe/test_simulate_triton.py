"""Triton's kernels inside `zeroulp.simulate()`."""

import contextvars
import importlib.util
import json
import struct
import warnings
from pathlib import Path

import pytest
import safetensors

import zeroulp
from zeroulp.simulator.errors import ToolUnavailable

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
TensorDescriptor = pytest.importorskip("triton.tools.tensor_descriptor").TensorDescriptor

pytestmark = pytest.mark.filterwarnings("error::zeroulp.UncertainBitsWarning")
KERNELS = Path(__file__).parents[2] / "data" / "kernels"
CAPTURES = sorted(path for path in KERNELS.glob("*.safetensors") if not path.name.startswith("cuda_"))


@pytest.fixture
def run():
    with zeroulp.simulate() as session:
        yield session


def bytes_of(x):
    return x.contiguous().view(torch.uint8)


def small_integers(*shape, dtype=torch.float16):
    """Whose products and sums are exact, so that PyTorch gives the answer."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.stem)
def test_a_capture_has_the_bits_of_an_h100(path, run):
    with safetensors.safe_open(path, "pt") as file:
        launch, names = json.loads(file.metadata()["launch"]), file.keys()
        inputs, want = (
            {
                name.removeprefix(side): file.get_tensor(name).clone()
                for name in names
                if name.startswith(side)
            }
            for side in ("in.", "out.")
        )
    spec = importlib.util.spec_from_file_location(path.stem, KERNELS / launch["source"])
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    got = module.run(**inputs)
    assert got.keys() == want.keys()
    assert all(got[name].shape == want[name].shape for name in want)
    assert run.launches
    if triton.__version__ != launch["versions"]["triton"]:
        pytest.skip("it ran, but this Triton may compile other arithmetic than the one that was captured")
    differing = {name: int((bytes_of(got[name]) != bytes_of(want[name])).sum()) for name in want}
    assert differing == dict.fromkeys(want, 0)


@triton.jit
def add_one(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, i < n) + 1, i < n)


def plus_one(x):
    add_one[(triton.cdiv(x.numel(), 64),)](x, y := torch.empty_like(x), x.numel(), BLOCK=64)
    return y


def test_a_launch_is_recorded(run):
    assert plus_one(torch.arange(100.0)).tolist() == list(range(1, 101))
    (launch,) = run.launches
    assert (launch.kernel, launch.grid, launch.block) == ("add_one", (2, 1, 1), (128, 1, 1))
    assert (launch.target, launch.configuration, launch.doubts, launch.error) == ("sm_90a", {}, (), None)
    assert launch.assembler.startswith("ptxas 1")


def test_libraries_that_ask_pytorch_find_triton(run):
    from torch.utils._triton import has_triton

    assert has_triton()
    assert triton.runtime.driver.active.get_active_torch_device() == torch.zeros(1).device
    assert triton.runtime.driver.active.utils.get_device_properties(0)["multiprocessor_count"] == 132


def test_an_empty_grid_launches_nothing(run):
    add_one[(0,)](x := torch.zeros(100), x, 100, BLOCK=64)
    assert not x.any()
    assert not run.launches


def test_a_store_past_a_tensor_names_it_and_the_line(run):
    x, room = torch.zeros(100), torch.zeros(100)
    with pytest.raises(
        zeroulp.KernelError, match=r"(?s)of y, which has 360.*test_simulate_triton\.py"
    ) as caught:
        add_one[(2,)](x, room[:90], 100, BLOCK=64)
    assert caught.value.kind == "out_of_bounds"
    assert not room[90:].any()
    assert run.launches[0].error == str(caught.value)


def test_a_tensor_with_no_memory_here_is_refused(run):
    with pytest.raises(zeroulp.InputError, match="x is on meta, but a simulated kernel takes CPU tensors"):
        plus_one(torch.zeros(100, device="meta"))
    freed = torch.zeros(100)
    freed.untyped_storage().resize_(0)
    with pytest.raises(zeroulp.InputError, match="x has no memory"):
        plus_one(freed)


def test_a_doubt_is_a_warning_once_for_each_kernel_at_the_users_line(run):
    x = torch.frombuffer(torch.zeros(101).numpy(), dtype=torch.float32, offset=4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plus_one(x), plus_one(x)
    (warning,) = (x for x in caught if x.category is zeroulp.UncertainBitsWarning)
    assert "add_one may not give a GPU's bits. The storage of x is not aligned" in str(warning.message)
    assert warning.filename == __file__
    assert [len(launch.doubts) for launch in run.launches] == [1, 1]


def test_heuristics_and_autograd(run):
    kernel = triton.heuristics({"BLOCK": lambda given: triton.next_power_of_2(given["n"])})(add_one)

    class Step(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert x.is_cuda
            kernel[(1,)](x, y := torch.empty(50, device="cuda"), 50)
            return y

        backward = forward

    x = torch.zeros(50, device="cuda", requires_grad=True)
    Step.apply(x).backward(torch.full((50,), 2.0))
    assert x.grad.tolist() == [3] * 50
    assert len(run.launches) == 2


def test_every_type_of_scalar_and_tuples(run):
    @triton.jit
    def store(
        out,
        flag,
        small,
        large,
        huge,
        real,
        a: tl.int8,
        b: tl.uint16,
        c: tl.float16,
        d: tl.bfloat16,
        e: tl.float64,
        nothing,
        nest,
    ):
        values = (
            flag,
            small,
            large,
            huge,
            real,
            a,
            b,
            c,
            d,
            e,
            nest[0],
            nest[1][1],
            tl.load(nest[1][0]),
            nest[2],
        )
        for i in tl.static_range(len(values)):
            tl.store(out + i, tl.cast(values[i], tl.float64))

    out, nest = torch.zeros(14, dtype=torch.float64), (1, (torch.tensor([7]), 2.5), tl.constexpr(9))
    store[(1,)](out, True, -5, -(2**40), 2**63 + 2**20, 0.1, 100, 65535, 0.1, 1.999, 0.1, None, nest)
    single, half = struct.unpack("<fe", struct.pack("<fe", 0.1, 0.1))
    cut_short = 2 - 2**-7
    assert out.tolist() == [
        1,
        -5,
        -(2**40),
        2**63 + 2**20,
        single,
        100,
        65535,
        half,
        cut_short,
        0.1,
        1,
        2.5,
        7,
        9,
    ]


def test_a_kernel_may_name_torch(run):
    @triton.jit
    def store(out):
        tl.store(out, torch.float16.itemsize)

    store[(1,)](out := torch.zeros(1, dtype=torch.int32))
    assert out.item() == 2


def test_a_compiled_function_runs_as_written_with_a_warning():
    def function(x):
        return 2 * plus_one(x.cuda())

    for _ in ("Dynamo may not be loaded", "now it is"):
        with (
            zeroulp.simulate() as run,
            pytest.warns(zeroulp.UncertainBitsWarning, match="torch.compile is off"),
        ):
            assert torch.compile(function, fullgraph=True)(torch.ones(100)).tolist() == [4] * 100
        assert len(run.launches) == 1
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.ones(1))
    assert len(graphs) == 1


def test_reinterpret(run):
    x, y = torch.tensor([0x3F80_0000] * 100, dtype=torch.int32), torch.zeros(100)
    add_one[(2,)](triton.reinterpret(x, tl.float32), y, 100, BLOCK=64)
    assert y.tolist() == [2] * 100


def test_pointers_in_a_table_and_in_an_integer():
    @triton.jit
    def gather(table, out: tl.int64):
        i = tl.program_id(0)
        row = tl.load(table + i).to(tl.pointer_type(tl.float32))
        tl.store(out.to(tl.pointer_type(tl.float32)) + i, tl.load(row + 3))

    rows, out = [torch.arange(4.0) * 2, torch.arange(8.0)[4:]], torch.zeros(2)
    table = torch.tensor([row.data_ptr() for row in rows])
    with zeroulp.simulate():
        gather[(2,)](table, out.data_ptr())
        assert out.tolist() == [6, 7]
        table[1] += 4
        with pytest.raises(zeroulp.KernelError, match="in no tensor that it was given"):
            gather[(2,)](table, out.data_ptr())


def test_device_print_and_device_assert(run, capsys):
    @triton.jit(debug=True)
    def speak(x):
        tl.device_print("value", tl.load(x))
        tl.device_assert(tl.load(x) > 0, "x must be positive")

    speak[(1,)](torch.tensor([1.5]), num_warps=1)
    assert "pid (0, 0, 0) idx () value: 1.500000\n" in capsys.readouterr().out
    with pytest.raises(zeroulp.KernelError, match="x must be positive") as caught:
        speak[(1,)](torch.tensor([-1.0]), num_warps=1)
    assert caught.value.kind == "assertion"


@triton.jit
def tiled_product(a, b, c, SPECIALISE: tl.constexpr = False):
    for tile in tl.range(tl.program_id(0), 2, tl.num_programs(0), warp_specialize=SPECIALISE):
        total = tl.zeros((128, 128), tl.float32)
        for k in range(0, a.shape[1], 64):
            total = tl.dot(a.load([tile * 128, k]), b.load([0, k]).T, total)
        c.store([tile * 128, 0], total.to(tl.float16))


@triton.jit
def product_of_pointers(a, b, c, m, n, k, SPECIALISE: tl.constexpr):
    a_tiles = tl.make_tensor_descriptor(a, [m, k], [k, 1], [128, 64])
    b_tiles = tl.make_tensor_descriptor(b, [n, k], [k, 1], [128, 64])
    tiled_product(a_tiles, b_tiles, tl.make_tensor_descriptor(c, [m, n], [n, 1], [128, 128]), SPECIALISE)


def ragged_operands():
    return small_integers(200, 160), small_integers(56, 160), torch.zeros(200, 56, dtype=torch.float16)


@pytest.mark.parametrize("blocks_a_program", [1, 2])
def test_descriptors_from_the_host(run, blocks_a_program):
    a, b, c = operands = ragged_operands()
    descriptors = map(TensorDescriptor.from_tensor, operands, ([128, 64], [128, 64], [128, 128]))
    tiled_product[(2,)](*descriptors, num_ctas=blocks_a_program)
    assert torch.equal(c.float(), a.float() @ b.float().T)
    assert run.launches[0].grid == (2 * blocks_a_program, 1, 1)


def test_specialised_warps_with_descriptors_from_the_device_which_need_an_allocator(run):
    def launch(allocator):
        if allocator:
            triton.set_allocator(allocator)
        product_of_pointers[(2,)](a, b, c, 200, 56, 160, SPECIALISE=True)

    a, b, c = ragged_operands()
    contextvars.Context().run(launch, lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    assert torch.equal(c.float(), a.float() @ b.float().T)
    assert run.launches[0].block == (384, 1, 1)
    with pytest.raises(zeroulp.KernelError, match="the allocator's scratch memory"):
        contextvars.Context().run(launch, lambda size, *_: torch.empty(size // 2, dtype=torch.int8))
    with pytest.raises(RuntimeError, match="no allocator was set"):
        contextvars.Context().run(launch, None)


def test_a_compiled_kernel_has_its_registers_but_no_handle():
    x = torch.zeros(100)
    with zeroulp.simulate():
        compiled = add_one.warmup(x, x, 100, BLOCK=64, grid=(1,))
        compiled[(2, 1, 1)](x, x, 100, 64)
        launcher = compiled.run
    assert x.tolist() == [1] * 100
    assert 0 < compiled.n_regs < 32
    assert (compiled.n_spills, compiled.module, compiled.function, compiled._run) == (0, None, None, None)
    assert 0 not in add_one.device_caches or torch.cuda.is_available()
    with pytest.raises(zeroulp.InputError, match="is from inside simulate"):
        launcher(2, 1, 1, 0, None, None, None, None, None, x, x, 100, 64)


@triton.jit
def running_sum(x, out, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 8)
    total = tl.load(out)
    for start in tl.static_range(0, 4, BLOCK):
        total += tl.sum(tl.load(x + start + tl.arange(0, BLOCK)))
    tl.debug_barrier()
    tl.store(out, total)


def tuned_sum(**options):
    configs = [triton.Config({"BLOCK": size}, num_warps=1) for size in (8, 1, 2)]
    return triton.autotune(configs, key=[], **options)(running_sum)


ORDER_MATTERS = [2.0**24, 0, 1, 1]


@pytest.mark.parametrize(
    ("autotune", "size"),
    [
        ("first", 1),
        ({"running_sum": 2}, 2),
        ({"running_sum": {"BLOCK": 2}}, 2),
        ({"running_sum": triton.Config({"BLOCK": 4}, num_warps=1)}, 4),
    ],
)
def test_autotuning_takes_the_stated_configuration_and_leaves_no_trace(autotune, size, monkeypatch):
    kernel, out = tuned_sum(cache_results=True), torch.zeros(1)
    monkeypatch.setattr(type(kernel), "check_disk_cache", None)
    before = vars(kernel) | {"cache": {}}
    with zeroulp.simulate(autotune=autotune) as run:
        kernel[(1,)](torch.tensor(ORDER_MATTERS), out)
        assert kernel.best_config.kwargs == {"BLOCK": size}
    assert [launch.configuration["BLOCK"] for launch in run.launches] == [size]
    assert out.item() == 2**24 + (2 if size == 2 else 0)
    assert vars(kernel) == before


def test_every_configuration_gets_the_same_memory_and_a_difference_is_told():
    with zeroulp.simulate(autotune="all") as run:
        tuned_sum()[(1,)](torch.ones(4), out := torch.ones(1))
        assert out.item() == 5
        with pytest.warns(zeroulp.UncertainBitsWarning, match=r"1 of the other 1 .*BLOCK: 2.* in out"):
            tuned_sum()[(1,)](torch.tensor(ORDER_MATTERS), out := torch.zeros(1))
        assert out.item() == 2**24
    assert [(x.configuration["BLOCK"], len(x.doubts)) for x in run.launches] == [
        (2, 0),
        (1, 0),
        (2, 0),
        (1, 1),
    ]


@pytest.mark.parametrize("autotune", ["first", "all"])
def test_the_first_tuning_resets_to_zero_as_on_a_gpu(autotune):
    kernel, out = tuned_sum(reset_to_zero=["out"]), torch.ones(1)
    with zeroulp.simulate(autotune=autotune):
        kernel[(1,)](torch.ones(4), out)
        kernel[(1,)](torch.ones(4), out)
    assert out.item() == 8


@pytest.mark.parametrize(
    ("autotune", "message"),
    [
        ("best", 'must be "first", "all" or a dict'),
        ({"running_sum": 3}, "must be a number from 0 to 2"),
        ({"running_sum": {"BLOCK": 3}}, "no configuration of running_sum has"),
        ({"runing_sum": 1}, "no autotuned kernel of that name ran; those that did: running_sum"),
    ],
)
def test_a_configuration_that_cannot_be_used_is_refused(autotune, message):
    with pytest.raises(zeroulp.InputError, match=message), zeroulp.simulate(autotune=autotune):
        tuned_sum()[(1,)](torch.ones(4), torch.ones(1))


def hooked():
    classes = triton.runtime.Autotuner, triton.compiler.CompiledKernel, triton.KernelInterface, torch.Tensor
    return (
        [dict(vars(x)) for x in (*classes, triton.runtime.driver)],
        [type(x) for x in (torch, torch.cuda, torch.version)],
        [vars(torch)[name] for name in ("Generator", "load", "compile", "__getattr__")],
        torch.autograd._engine_run_backward,
        torch.overrides._get_current_function_mode_stack(),
    )


def test_leaving_undoes_every_patch_after_an_error_nested_and_out_of_order():
    before, x = hooked(), torch.zeros(100)
    with pytest.raises(KeyboardInterrupt), zeroulp.simulate():
        raise KeyboardInterrupt
    assert hooked() == before
    with zeroulp.simulate() as outer:
        with zeroulp.simulate(seed=1) as inner:
            plus_one(x)
        plus_one(x.cuda()), plus_one(x)
    assert (len(outer.launches), len(inner.launches), hooked()) == (2, 1, before)
    first, second = zeroulp.simulate(), zeroulp.simulate()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert plus_one(x.cuda()).is_cuda
    second.__exit__(None, None, None)
    assert hooked() == before


def test_a_triton_that_the_hook_does_not_fit_is_refused(monkeypatch):
    before = hooked()
    with monkeypatch.context() as patch:
        patch.setattr(triton, "__version__", "3.1.0")
        with zeroulp.simulate(), pytest.raises(ToolUnavailable, match=r"Triton 3\.1\.0 is too old"):
            plus_one(torch.zeros(100))
    with monkeypatch.context() as patch:
        patch.delattr(triton.compiler.CompiledKernel, "_init_handles")
        with zeroulp.simulate(), pytest.raises(ToolUnavailable, match=r"has changed .*_init_handles"):
            plus_one(torch.zeros(100))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(zeroulp.InputError, match="TRITON_INTERPRET is set"), zeroulp.simulate():
        pass
    assert hooked() == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_runs_the_same_kernels_before_and_after_and_its_tensors_are_refused_inside():
    kernel, real = tuned_sum(reset_to_zero=["out"]), torch.ones(100, device="cuda")
    compiled = add_one[(2,)](real, real, 100, BLOCK=64)
    with zeroulp.simulate() as run:
        compiled[(2, 1, 1)](x := torch.ones(100, device="cuda"), x, 100, 64)
        from_inside = add_one[(2,)](x, x, 100, BLOCK=64)
        kernel[(1,)](x, torch.zeros(1))
        assert torch.equal(x, real.cpu() + 1)
        with pytest.raises(zeroulp.InputError, match=r"x is on cuda:0.*pass x\.cpu\(\)"):
            plus_one(real)
    assert (len(run.launches), kernel.cache) == (3, {})
    from_inside[(2, 1, 1)](real, real, 100, 64)
    compiled[(2, 1, 1)](real, real, 100, 64)
    kernel[(1,)](plus_one(real), out := torch.zeros(1, device="cuda"))
    assert (out.item(), len(kernel.cache)) == (20, 1)


@triton.jit
def minus_maximum(x, SIZE: tl.constexpr):
    row = tl.load(x + tl.arange(0, SIZE))
    tl.store(x + tl.arange(0, SIZE), row - tl.max(row))


def test_a_block_with_too_many_registers_is_out_of_resources():
    with zeroulp.simulate(), pytest.raises(triton.OutOfResources, match="threads"):
        minus_maximum[(1,)](torch.zeros(1 << 16), 1 << 16, num_warps=32, maxnreg=128)
