"""Races and unwritten memory in Triton's kernels, and in PyTorch's tensors."""

import pytest

import zeroulp
from zeroulp.simulator.errors import KernelError

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def add_one(x, out, n):
    i = tl.arange(0, 128)
    tl.store(out + i, tl.load(x + i, mask=i < n) + 1, mask=i < n)


@triton.jit
def reverse(x, scratch, out, waits: tl.constexpr):
    i = tl.arange(0, 128)
    tl.store(scratch + i, tl.load(x + i))
    if waits:
        tl.debug_barrier()
    tl.store(out + i, tl.load(scratch + 127 - i))


@triton.jit
def locked_sum(x, total, lock, order: tl.constexpr):
    i = tl.arange(0, 128)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + i, tl.load(total + i) + tl.load(x + i))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0, sem=order)


@triton.jit
def count(counter):
    tl.store(counter, tl.load(counter) + 1)


def test_a_missing_barrier_is_found_at_its_lines_unless_the_checks_are_off():
    x = torch.arange(128.0)
    with zeroulp.simulate() as run:
        reverse[(1,)](x, torch.zeros(128), out := torch.zeros(128), True)
        assert torch.equal(out, x.flip(0))
        with pytest.raises(KernelError, match=r"of scratch:\n.*checks.py:2[25] .*\n.*checks.py:2[25] "):
            reverse[(1,)](x, torch.zeros(128), out, False)
    assert [launch.broken_rule for launch in run.launches] == [None, "race"]
    with zeroulp.simulate(checks=False):
        reverse[(1,)](x, torch.zeros(128), out, False)


def test_a_lock_needs_its_release():
    x, total, lock = torch.ones(128), torch.zeros(128), torch.zeros(1, dtype=torch.int32)
    with zeroulp.simulate() as run:
        locked_sum[(40,)](x, total, lock, "release")
        assert total.tolist() == [40] * 128
        with pytest.raises(KernelError, match=r"a race on byte .* of total"):
            locked_sum[(40,)](x, total, lock, "relaxed")
    assert not run.launches[0].remarks


def test_warps_may_load_a_scalar_that_only_one_of_them_uses():
    with zeroulp.simulate() as run:
        count[(1,)](counter := torch.zeros(1))
    assert counter.item() == 1
    assert "no result depends on it" in run.launches[0].remarks[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.int64])
def test_a_new_tensor_is_unwritten_until_a_kernel_or_pytorch_writes_it(dtype):
    with zeroulp.simulate() as run:
        out = torch.zeros(128, dtype=dtype)
        for x in (torch.empty(128, dtype=dtype, device="cuda"), torch.empty_like(out), out.new_empty(128)):
            add_one[(1,)](out, x, 50)
            x[64:] = 3
            assert run.unwritten(x.view(2, 64).T).nonzero()[0].tolist() == [*range(50, 64)]
            add_one[(1,)](x, out, 50)
            with pytest.raises(KernelError, match=f"byte {50 * x.itemsize} of x, which nothing has written"):
                add_one[(1,)](x, out, 51)
        assert not run.unwritten(out).any()


def with_junk():
    add_one[(1,)](torch.empty(128).index_fill_(0, torch.arange(100), 1), out := torch.empty(128), 128)
    return out


def test_junk_may_lie_in_scratch_and_in_padding():
    with zeroulp.simulate() as run:
        padded = with_junk()[:100]
        selected = torch.where(torch.arange(128) < 100, with_junk() * 2, 0)
        assert (padded.sum().item(), selected.sum().item()) == (200, 400)
    assert "That is an error if they are used" in run.launches[0].remarks[0]


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda x: x, "still has it as the block ends"),
        (lambda x: x.sum().item(), "Python then reads it, by item"),
        (lambda x: add_one[(1,)](x.flip(0), torch.zeros(128), 1), "byte 0 of x, which holds junk"),
    ],
)
def test_junk_is_an_error_once_it_is_used(use, words):
    with pytest.raises(KernelError, match=words) as raised, zeroulp.simulate():
        _kept = use(with_junk())
    assert raised.value.kind == "uninitialised"
    assert "byte 400 of x, which nothing has written" in str(raised.value)
