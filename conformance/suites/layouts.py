"""Raw dumps of registers, shared memory and tile order, where a wrong layout cannot cancel itself."""

from collections.abc import Iterator
from dataclasses import astuple
from functools import partial
from itertools import product

import numpy as np

from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.observe.harness import Harness
from zeroulp.device.compiler import Kernel
from zeroulp.device.kernels.gemm_fp8 import GemmFp8Config
from zeroulp.device.probes import wgmma
from zeroulp.simulator.formats import E4M3, Array, bits, widen
from zeroulp.simulator.layouts.core import Descriptor, swizzle, wgmma_accumulator
from zeroulp.simulator.layouts.scaled_gmma import ATOM_WIDTHS, V_BLOCK, ScaledGmma, wgmma_fp8
from zeroulp.simulator.layouts.scheduler import v5_schedule
from zeroulp.simulator.oracles import Oracle

GMMAS = {
    **{f"atom{n}": ScaledGmma(tile_n=n) for n in reversed(ATOM_WIDTHS)},
    "k32": ScaledGmma(tile_n=64, tile_k=32),
    "k64": ScaledGmma(tile_n=64, tile_k=64),
    "iter_m": ScaledGmma(128, 64),
    "iter_n": ScaledGmma(64, 320),
    "pipe_m_batch_n": ScaledGmma(128, 128, pipe_m=2, batch_n=2),
    "batch_m_pipe_n": ScaledGmma(128, 128, batch_m=2, pipe_n=2),
    "iter_pipe_batch_m": ScaledGmma(512, 64, 64, batch_m=2, pipe_m=2),
    "pipe_batch_n": ScaledGmma(64, 256, batch_n=2, pipe_n=2),
}


def _launch_image(gpu: Harness, x: Tensors) -> None:
    wgmma.tma_image(gpu.upload(x["box"]), gpu.output("image", (x["box"].size,), np.uint16))


def _predict_image(x: Tensors, _: Oracle) -> Tensors:
    box = x["box"].view(np.uint8)
    return {"image": box[swizzle(box.shape[1], len(box)).inverse.table()].view(np.uint16)}


def _numbered_box(width_bytes: int) -> Tensors:
    return {"box": np.arange(40 * width_bytes // 2, dtype=np.uint16).reshape(40, -1)}


def _descriptor_inputs(width_bytes: int) -> Tensors:
    """Operands with gaps between their groups of rows, the second some steps along K."""
    stride = 16 * width_bytes or 512
    a = Descriptor(1024, width_bytes, stride, 0 if width_bytes else 256)
    b = Descriptor(17 * 1024 + max(width_bytes - 32, 0), width_bytes, stride // 2, 0 if width_bytes else 128)
    image = bits(Draws(width_bytes).floats((26 * 1024,), -2, 2, E4M3))
    return {"image": image, "descriptors": np.array([a.bits, b.bits], np.uint64)}


def _launch_raw(gpu: Harness, x: Tensors, *, kernel: Kernel) -> None:
    dump = gpu.output("registers", (4, 32, 32), np.float32)
    wgmma.raw(kernel, gpu.upload(x["image"]), gpu.upload(x["descriptors"]), dump)


def _predict_raw(x: Tensors, _: Oracle) -> Tensors:
    a, b = (Descriptor.from_bits(int(word)) for word in x["descriptors"])
    return {"registers": wgmma_fp8(x["image"], a, b, 64)}


def _raw_float64(x: Tensors) -> Array:
    reads = (Descriptor.from_bits(int(word)).addresses(64) for word in x["descriptors"])
    a, b = (widen(x["image"][addresses].view(E4M3.dtype)) for addresses in reads)
    return np.asarray((a @ b.T)[wgmma_accumulator(64).table()])


def gmma_inputs(gmma: ScaledGmma, blocks: int = 2) -> Tensors:
    draws, k = Draws(astuple(gmma)), blocks * gmma.tile_k
    return {
        "a": draws.floats((gmma.tile_m, k), -3, 3, E4M3),
        "b": draws.floats((gmma.tile_n, k), -3, 3, E4M3),
        "u": draws.floats((gmma.tile_m, blocks), -2, 2),
        "v": draws.floats((gmma.frag_v_size, blocks), -2, 2),
    }


def _launch_gmma(gpu: Harness, x: Tensors, *, kernel: Kernel, first_column: int) -> None:
    dump = gpu.output("registers", (4, 32, len(x["a"]) * len(x["b"]) // 128), np.float32)
    a, b, u, v = (gpu.upload(array) for array in (x["a"], x["b"], x["u"].T, x["v"].T))
    wgmma.scaled_gmma(kernel, a, b, u, v, first_column, dump)


def _predict_gmma(gmma: ScaledGmma, first_column: int, x: Tensors, _: Oracle) -> Tensors:
    return {"registers": gmma.walk(x["a"], x["b"], x["u"], x["v"], first_column)}


def _gmma_float64(gmma: ScaledGmma, first_column: int, x: Tensors) -> Array:
    v = x["v"][(first_column % V_BLOCK + np.arange(gmma.tile_n)) // V_BLOCK]
    a, b = (widen(codes) * scales.repeat(gmma.tile_k, 1) for codes, scales in ((x["a"], x["u"]), (x["b"], v)))
    return np.asarray((a @ b.T)[gmma.accumulator.table()])


_SCHEDULE_LENGTH = 400  # more than the tiles of either problem


def _schedule_inputs() -> Tensors:
    return {"shape": np.array([1700, 1250]), "offsets": np.array([0, 5, 5, 400, 656, 1700, 1700], np.int32)}


def _launch_schedule(gpu: Harness, x: Tensors, *, config: GemmFp8Config, length: int) -> None:
    (m, n), shape = x["shape"].tolist(), (length, config.multicast_a * config.multicast_b, 3)
    wgmma.schedule(config, m, n, None, gpu.output("dense", shape, np.int32))
    wgmma.schedule(config, m, n, gpu.upload(x["offsets"]), gpu.output("grouped", shape, np.int32))


def _predict_schedule(config: GemmFp8Config, x: Tensors, _: Oracle) -> Tensors:
    dumps, (m, n) = {}, x["shape"].tolist()
    options = {name: getattr(config, name) for name in ("multicast_a", "multicast_b", "swizzle", "raster")}
    for name, offsets in (("dense", None), ("grouped", x["offsets"])):
        plan = v5_schedule(m, n, offsets, **options)
        row = plan.row if offsets is None else plan.row + offsets[plan.group]
        busy = np.stack([plan.group, row, plan.column], -1)[plan.cluster_has_work[:, 0]]
        idle = ((0, _SCHEDULE_LENGTH - len(busy)), (0, 0), (0, 0))
        dumps[name] = np.pad(busy, idle, constant_values=-1).astype(np.int32)
    return dumps


def cases() -> Iterator[Case]:
    for width in (32, 64, 128):
        about = f"Shared memory after a TMA load with the {width}-byte swizzle"
        inputs, launch = partial(_numbered_box, width), partial(_launch_image)
        yield Case(
            f"layouts/swizzle{width}", about, "swizzle", wgmma.TMA_IMAGE, inputs, launch, _predict_image
        )
    for width in (0, 32, 64, 128):
        about = f"Registers after one wgmma with the simulator's descriptors, swizzle {width or 'off'}"
        kernel, inputs = wgmma.raw_kernel(64), partial(_descriptor_inputs, width)
        name, launch = f"layouts/descriptor{width}", partial(_launch_raw, kernel=kernel)
        yield Case(name, about, "Descriptor", kernel, inputs, launch, _predict_raw, _raw_float64)
    for name, gmma in GMMAS.items():
        kernel, first_column = wgmma.scaled_gmma_kernel(astuple(gmma)), gmma.tile_n
        yield Case(
            f"layouts/scaled_gmma_{name}",
            f"Raw accumulator registers of ScaledGmmaFP8_TN<{', '.join(map(str, astuple(gmma)))}>",
            "ScaledGmma",
            kernel,
            partial(gmma_inputs, gmma),
            partial(_launch_gmma, kernel=kernel, first_column=first_column),
            partial(_predict_gmma, gmma, first_column),
            partial(_gmma_float64, gmma, first_column),
        )
    for (a, b, bands), raster in product(((1, 1, 5), (2, 1, 2), (1, 2, 0), (2, 2, 1)), ("row", "column")):
        config = GemmFp8Config(multicast_a=a, multicast_b=b, swizzle=bands, raster=raster)  # type: ignore[arg-type]
        yield Case(
            f"layouts/schedule_{b}x{a}_{raster}",
            f"The kernel's tile order: {b}×{a} clusters, {raster} raster, swizzle {bands}",
            "v5_schedule",
            wgmma.schedule_kernel(config),
            _schedule_inputs,
            partial(_launch_schedule, config=config, length=_SCHEDULE_LENGTH),
            partial(_predict_schedule, config),
        )
