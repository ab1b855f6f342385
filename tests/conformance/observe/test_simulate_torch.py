"""What PyTorch tells launchers inside `zeroulp.simulate()`."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import zeroulp

torch = pytest.importorskip("torch")


@pytest.fixture
def run():
    with zeroulp.simulate() as session:
        yield session


def test_launchers_find_one_h100(run):
    x = torch.zeros(2)
    assert (x.is_cuda, x.device.type, x.device.index, x.get_device()) == (True, "cuda", 0, 0)
    assert isinstance(x.device, torch.device)
    assert x.device == torch.device("cuda", 0) == torch.device(x.device) == copy.deepcopy(x.device)
    assert str(x.device) == f"{x.device}" == "cuda:0"
    assert (torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.current_device()) == (True, 1, 0)
    assert torch.cuda.get_device_properties(x.device).multi_processor_count == 132
    assert torch.cuda.get_device_capability() == (9, 0)
    assert torch.version.cuda
    assert not torch.zeros(2, device="meta").is_cuda
    with torch.cuda.device(x.device), torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_event(torch.cuda.current_stream().record_event())
        torch.cuda.synchronize()
    with pytest.raises(zeroulp.InputError, match="CUDA graphs are not simulated"):
        torch.cuda.CUDAGraph()


def on_default_device():
    with torch.device("cuda"):
        return torch.ones(2)


def loaded():
    torch.save(torch.ones(2), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cuda")


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, device="cuda"),
        lambda: torch.ones(2, device=torch.device("cuda:0")),
        lambda: torch.ones(2, device=torch.cuda.current_device()),
        lambda: torch.ones(2, device=torch.zeros(1).device.type),
        lambda: torch.tensor([1.0, 1.0], device="cuda"),
        lambda: torch.as_tensor([1.0, 1.0], device="cuda"),
        lambda: torch.zeros(1).new_ones(2, device="cuda"),
        lambda: torch.ones(2, pin_memory=True).pin_memory().cuda(non_blocking=True),
        lambda: torch.ones(2, dtype=torch.int8).to("cuda", torch.float32),
        lambda: torch.ones(2, dtype=torch.int8).to(dtype=torch.float32, device="cuda"),
        lambda: torch.rand(2, device="cuda", generator=torch.Generator("cuda")).ceil(),
        lambda: torch.nn.LayerNorm(2).cuda().weight,
        lambda: torch.nn.LayerNorm(2).to("cuda").weight,
        lambda: torch.nn.LayerNorm(2, device="cuda").weight,
        lambda: ThreadPoolExecutor().submit(torch.ones, 2, device=torch.zeros(1).device).result(),
        on_default_device,
        loaded,
    ],
)
def test_a_tensor_placed_on_the_gpu_is_in_the_cpus_memory(make):
    with zeroulp.simulate():
        x = make()
    assert (x.device.type, x.is_cuda, x.dtype, x.tolist()) == ("cpu", False, torch.float32, [1, 1])


def test_only_a_move_between_host_and_device_copies(run):
    host = torch.zeros(2)
    placed = host.cuda()
    placed += 1
    back, computed = placed.cpu(), 2 * placed
    placed += 1
    assert (host.tolist(), back.tolist()) == ([0, 0], [1, 1])
    assert placed.cuda() is placed.to("cuda") is placed
    assert computed.cuda() is computed
    assert host.cpu() is host.to(placed.device) is host


def test_a_custom_operator_may_name_the_device(run):
    @torch.library.custom_op("zeroulp_tests::shifted", mutates_args=())
    def shifted(x: torch.Tensor, by: float = 1.0) -> torch.Tensor:
        return x + torch.full((2,), by, device="cuda")

    assert shifted(torch.ones(2)).tolist() == [2, 2]
    assert torch.ops.zeroulp_tests.shifted(torch.ones(2), by=2).tolist() == [3, 3]


def test_pytorchs_own_code_stays_on_the_cpu(run):
    layer = copy.deepcopy(torch.nn.LayerNorm(2).cuda())
    torch.utils.checkpoint.checkpoint(layer, torch.ones(2).cuda(), use_reentrant=False).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=1).step()
    assert repr(layer.bias.detach()) == "tensor([-1., -1.])"


def test_what_was_imported_or_mocked_inside_is_real_afterwards():
    real, truth = torch.cuda.is_available, torch.cuda.is_available()
    with zeroulp.simulate():
        from torch.cuda import is_available

        assert is_available()
        with mock.patch("torch.cuda.is_available", return_value="mocked"):
            assert torch.cuda.is_available() == "mocked"
        assert torch.cuda.is_available() is True
    assert is_available() == truth
    assert torch.cuda.is_available is real
