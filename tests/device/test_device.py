"""What can be checked of the device package without a GPU."""

import ctypes
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import bank_probe
from zeroulp.conformance.observe import devices
from zeroulp.conformance.observe.digests import cuda_form
from zeroulp.conformance.observe.harness import Placement
from zeroulp.conformance.suites import all_cases
from zeroulp.device import (
    DeviceUnavailable,
    GemmFp8Config,
    LaunchError,
    SplitKWorkspace,
    gemm_fp8,
    launch_cache,
    machine,
)
from zeroulp.device.arrays import View, is_aligned
from zeroulp.device.compiler import SOURCES, Kernel, compile_cubin, run_nvrtc
from zeroulp.device.kernels import gemm_int8 as int8_launcher
from zeroulp.device.kernels import split_k as split_k_launcher
from zeroulp.device.kernels.gemm_fp8 import COSTS, default_config, kernel_for
from zeroulp.device.runtime import for_gpu

KERNELS = [case.kernel for case in all_cases() if isinstance(case.kernel, Kernel)]


@pytest.mark.parametrize(
    ("m", "n", "groups", "want"),
    [
        (4096, 4096, 1, (128, 256, "column")),
        (8192, 8192, 1, (128, 256, "column")),
        (4096, 2112, 1, (128, 192, "column")),
        (512, 4096, 1, (128, 128, "column")),
        (128, 4096, 1, (64, 64, "row")),
        (16, 4096, 1, (64, 32, "row")),
        (4096, 4096, 8, (128, 192, "row")),
    ],
)
def test_fp8_tiles_are_chosen_by_shape(m, n, groups, want):
    config = default_config(m, n, 4096, groups, multiprocessors=132)
    assert (config.tile_m, config.tile_n, config.raster) == want


@pytest.mark.parametrize("groups", [1, 8])
def test_one_multiprocessor_gets_no_cluster(groups):
    config = default_config(4096, 4032, 128, groups, multiprocessors=1)
    assert config.multicast_a == config.multicast_b == 1


def test_every_kernel_compiles_to_a_cubin():
    pytest.importorskip("cuda.bindings")
    kernels = list({*KERNELS} | {*bank_probe.KERNELS.values()})
    assert {name for kernel in kernels for name in kernel.sources} == {
        path.name for path in SOURCES.iterdir()
    } | {"oracle.cu", bank_probe.SOURCE}
    with ThreadPoolExecutor(2) as pool:
        compiled = dict(zip(kernels, pool.map(compile_cubin, kernels), strict=True))
    for kernel, (cubin, log) in compiled.items():
        assert cubin.startswith(b"\x7fELF")
        assert "warning" not in log, kernel
        assert "Performance Loss" not in log, kernel
    for config in (GemmFp8Config(), *COSTS):
        assert " 0 bytes spill stores" in compiled[kernel_for(config, "bf16")][1]


def test_a_fence_lies_between_the_release_of_scales_and_the_copy_over_them():
    """Whether its lack shows on a GPU depends on how ptxas orders the loads. V's copies follow U's."""
    pytest.importorskip("cuda.bindings")
    kernel = kernel_for(GemmFp8Config(), "f32")
    ptx = run_nvrtc(kernel.file, kernel.sources, kernel.flags).ptx
    steps = re.findall(r"mbarrier\.try_wait|fence\.proxy\.async|cp\.async\.bulk\.tensor|cp\.async\.ca", ptx)
    copies_of_u = [
        i for i, pair in enumerate(pairwise(steps)) if pair == ("cp.async.bulk.tensor", "cp.async.ca")
    ]
    assert copies_of_u
    assert {steps[i - 1] for i in copies_of_u} == {"fence.proxy.async"}


def test_kernels_that_start_early_read_nothing_as_constant():
    """The compiler may move such a load above the wait for the launch that writes its memory."""
    texts = [cuda_form(" ".join(kernel.sources.values())) for kernel in set(KERNELS)]
    early = [text for text in texts if "await_earlier_launch ( ) ;" in text]
    assert early
    assert not [found for text in early for found in re.findall(r"__ldg|\.nc\b|__restrict", text)]


def test_what_a_repeated_launch_is_keyed_by():
    workspace, key = SplitKWorkspace(), launch_cache._keys[SplitKWorkspace]
    before = key(workspace)
    assert before == key(workspace) != key(SplitKWorkspace())
    workspace.locks = "other memory"
    assert key(workspace) != before
    tokens = [launch_cache.thread_token()]
    for _ in range(2):  # the second thread may well get the number of the first
        with ThreadPoolExecutor(1) as pool:
            tokens.append(pool.submit(launch_cache.thread_token).result())
    assert len({*tokens, launch_cache.thread_token()}) == 3


@pytest.mark.parametrize("capability", [(8, 6), (8, 9), (9, 0), (12, 0)], ids=str)
def test_portable_kernels_compile_for_later_gpus(capability):
    """The test above compiles them for their oldest target, sm_75 or sm_80."""
    pytest.importorskip("cuda.bindings")
    one_of_each = {kernel.file: kernel for kernel in KERNELS if kernel.target != "sm_90a"}
    files = ["gemm_split_k.cu", "gemm_int8.cu", "quantize_fp8.cu", "decode_attention.cu", "append_kv.cu"]
    if capability >= (8, 9):
        files.append("quantize_mx.cu")
    for file in files:
        kernel = for_gpu(one_of_each[file], machine.Gpu(0, "", capability, 1, 0))
        assert "for 'sm_{}{}'".format(*capability) in compile_cubin(kernel)[1]


@pytest.mark.parametrize("shared_kib", [99, 163, 227])
def test_a_default_tiling_fits_every_gpu_and_cut_of_k(shared_kib):
    for m, tile_k, k_groups in product((1, 64, 65), (64, 128, 256), (1, 2, 4)):
        tiling = split_k_launcher.choose_tiling(m, tile_k, k_groups, shared_kib << 10)
        assert tiling.shared_bytes(2 * tile_k, k_groups) <= shared_kib << 10
    assert (
        int8_launcher.choose_tiling(1, 4096, 4096, machine.Gpu(0, "", (8, 6), 100, shared_kib << 10)).tile_m
        == 128
    )


@pytest.fixture
def no_driver(monkeypatch):
    def load(name, *args, real=ctypes.CDLL, **kwargs):
        if name in ("libcuda.so.1", "nvcuda.dll"):
            raise OSError("not found")
        return real(name, *args, **kwargs)

    monkeypatch.setattr(ctypes, "CDLL", load)
    machine.driver_version.cache_clear()


@pytest.mark.usefixtures("no_driver")
def test_no_driver(cli, fp8):
    for arguments in (["run", "--device", "gpu"], ["record", "--recordings", "new"], ["bench", "-k", "4096"]):
        done = cli(*arguments)
        assert (done.code, len(done.err.splitlines())) == (3, 1)
        assert "no NVIDIA driver" in done.err
    assert "Replayed because no NVIDIA driver" in cli("run", "-k", "swizzle32").out
    assert "no NVIDIA driver" in cli("doctor").out
    with pytest.raises(DeviceUnavailable, match="no NVIDIA driver"):
        gemm_fp8(**fp8)


def test_no_cupy(monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "cupy", None)
    driver = SimpleNamespace(cuDriverGetVersion=lambda version: setattr(version._obj, "value", 13000))
    monkeypatch.setattr(machine, "driver_library", lambda: driver)
    monkeypatch.setattr(machine, "driver_version", machine.driver_version.__wrapped__)
    monkeypatch.setattr("zeroulp.commands.doctor.driver_version", machine.driver_version)
    run, doctor = cli("run", "-k", "swizzle32"), cli("doctor").out
    assert run.code == 0
    assert "Replayed because CuPy is not installed" in run.out
    assert "so zeroulp run replays recordings" in doctor
    assert all("uv run --extra cuda13 zeroulp run" in text for text in (run.out, doctor))


@pytest.mark.parametrize("status", [0, 100])
def test_a_gpu_is_described_by_the_driver_alone(monkeypatch, status):
    def answer(place, value):
        place._obj.value = value

    attributes = {75: 9, 76: 0, 16: 132, 97: 232448}
    driver = SimpleNamespace(
        cuInit=lambda flags: status,
        cuDeviceGet=answer,
        cuDeviceGetName=lambda name, size, device: setattr(name, "value", b"card %d" % device.value),
        cuDeviceGetAttribute=lambda place, number, device: answer(place, attributes[number]),
    )
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(machine, "driver_library", lambda: driver)
    monkeypatch.setattr(machine, "_describe", machine._describe.__wrapped__)
    if status:
        with pytest.raises(DeviceUnavailable, match=r"no usable GPU \(cuInit gave 100\); check nvidia-smi"):
            machine.find_gpu(3)
    else:
        assert machine.find_gpu(3) == machine.Gpu(3, "card 3", (9, 0), 132, 232448)


@pytest.mark.parametrize("kinds", [[], ["guard", "unrepeatable"]], ids=str)
def test_a_live_run_is_recorded_with_what_its_two_launches_showed(monkeypatch, cli, kinds):
    def launch_once(case, inputs, poison):
        image = case.predict(inputs, "numpy")["image"].copy()
        if kinds:
            image[0] = poison
        return {"image": image}, ["image"] if kinds else []

    monkeypatch.setattr(devices, "launch_once", launch_once)
    monkeypatch.setattr(devices, "find_gpu", lambda: machine.Gpu(0, "a card", (9, 0), 132, 227 << 10))
    monkeypatch.setattr(devices, "driver_version", lambda: "CUDA 13.0")
    monkeypatch.setattr(devices, "compiler_version", lambda: "NVRTC 13.0")
    options = "-k", "swizzle32", "--recordings", "new", "--oracle", "numpy", "--json"
    for command, source in ((["record"], "gpu"), (["run", "--device", "recorded"], "recorded")):
        (result,) = cli(*command, *options).json["results"]
        assert (result["device"], result["status"]) == (source, "differs" if kinds else "exact")
        assert [cause["kind"] for cause in result["causes"]][:2] == kinds
    entry = json.loads(Path("new/layouts/swizzle32.json").read_text())
    assert list(entry) == ["format", "origin", "flags", "digests", "outputs", "faults"]
    assert entry["flags"].startswith("--gpu-architecture=sm_90a")


def test_the_wrong_gpu(monkeypatch, cli):
    monkeypatch.setattr(
        "zeroulp.conformance.observe.devices.find_gpu", lambda: machine.Gpu(0, "A100", (8, 0), 108, 163 << 10)
    )
    monkeypatch.setattr("zeroulp.conformance.observe.devices.driver_version", lambda: "CUDA 13.0")
    monkeypatch.setattr("zeroulp.conformance.observe.devices.compiler_version", lambda: "NVRTC 13.0")
    done = cli("run", "--device", "gpu", "-k", "ties_f32")
    assert done.code == 3
    assert "A100 has compute capability 8.0, but this kernel needs 9.0" in done.out
    done = cli("run", "-k", "ties_f32", "--json")
    assert (done.code, done.json["results"][0]["device"]) == (0, "recorded")
    assert "A100" in done.json["notes"][0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tile_n": 100}, "tile_n is 100"),
        ({"tile_n": 192}, "set teams to 1"),
        ({"stages": 9}, "fewer stages"),
        ({"stages": 1}, "2 to 16"),
        ({"pipe_n": 2}, "width of an atom"),
        ({"batch_m": 2}, "tile_m is 256"),
        ({"raster": "diagonal"}, "raster"),
        ({"tile_n": 32}, "width of an atom"),
        ({"in_flight": 1}, "needs teams=1"),
        ({"in_flight": 2, "teams": 1, "tile_n": 192}, "set in_flight to 1"),
    ],
)
def test_impossible_configurations(fields, message):
    with pytest.raises(LaunchError, match=message):
        GemmFp8Config(**fields)


@pytest.mark.parametrize(
    ("address", "shape", "strides", "in_place"),
    [
        (0, (4, 20), (32, 1), True),
        (0, (1, 20), (20, 1), True),
        (0, (4, 20), (20, 1), False),
        (8, (4, 32), (32, 1), False),
        (0, (4, 32), (0, 1), False),
        (0, (4, 32), (-32, 1), False),
        (0, (16, 16), (1, 16), False),
        (0, (2, 4, 32), (32, 64, 1), False),
    ],
)
def test_what_tma_reads_in_place(address, shape, strides, in_place):
    assert is_aligned(View(None, address, shape, strides, "uint8", 1, 0)) == in_place


def test_a_placement_touches_only_its_own_elements():
    buffer = np.zeros(64, np.uint8)
    Placement(4, column_major=True, shift=1).view(buffer, 8, (3, 2), np.dtype(np.uint16))[...] = 0x0101
    assert np.flatnonzero(buffer.view(np.uint16)).tolist() == [5, 6, 7, 9, 10, 11]
