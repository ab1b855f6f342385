"""The kernels that verify_mutants.py changes. Each can be built as it is, and in float64 throughout."""

import hashlib
import importlib.util
import json
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors
import torch
from corpus_launches import watching

import zeroulp

CAPTURED = Path(__file__).parents[1] / "tests" / "data" / "kernels"
OURS = Path(__file__).with_name("mutation_kernels.cu")
_FOLDER = tempfile.TemporaryDirectory()
_CUDA_IN_FLOAT64 = (
    (r"\b(__half2float|__bfloat162float)\b", ""),
    (r"\b(float|__half|__nv_bfloat16)\b", "double"),
    (r"\b(?:__)?(exp|rsqrt|fmax|tanh)f\b", r"\1"),
    (r"(?<=[\d.])f\b", ""),
)


def imported(text):
    """Triton reads a kernel's text from its file."""
    path = Path(_FOLDER.name, f"kernel_{hashlib.sha1(text.encode()).hexdigest()}.py")
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def widened(inputs):
    return {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}


def fill_new_tensors():
    """With NaN, or `torch.empty` could hold the answer from an earlier run."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)


def _captured(name):
    with safetensors.safe_open(CAPTURED / f"{name}.safetensors", "pt") as file:
        inputs = {key[3:]: file.get_tensor(key).clone() for key in file.keys() if key.startswith("in.")}  # noqa: SIM118
        return inputs, json.loads(file.metadata()["launch"])


def _prepare_interpreter():
    np.seterr(all="ignore")
    fill_new_tensors()


@cache
def _interpreter():
    """A process of its own, since Triton chooses as it is imported."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        pool.submit(_prepare_interpreter).result()
    return pool


def _range_of_tensors(*ends):
    """With NumPy 2.4, the interpreter cannot turn its own scalars into indices."""
    return range(*(x.handle.data.item() if hasattr(x, "handle") else x for x in ends))


def _interpreted(text, inputs):
    module = imported(text)
    module.range = _range_of_tensors
    tensors = {name: torch.from_numpy(x) for name, x in inputs.items()}
    return {name: y.numpy() for name, y in module.run(**tensors).items()}


class TritonSubject:
    def __init__(self, name):
        self.name, self.text = name, (CAPTURED / f"{name}.py").read_text()
        self.inputs, self.reference = _captured(name)[0], imported(self.text).reference
        self.body = re.search(r"(?s)@triton.jit\n.*?\n(.*?)\n\n\n", self.text).span(1)

    def built(self, text):
        return imported(text).run

    def code(self, text):
        """Its PTX, less what names the source."""
        calls = []
        with zeroulp.simulate(), watching(lambda call, storages, launch: calls.append(call)):
            self.built(text)(**self.inputs)
        return [
            re.sub(rb"(?s:\.file.*)|(\.loc\b|//|\$L__tmp).*\n", b"", x.files[".ptx"]).split() for x in calls
        ]

    def in_float64(self, text):
        """Under Triton's interpreter."""
        text = re.sub(r"\b(tl|torch)\.float(32|8\w+)", r"\1.float64", text)
        text = re.sub(r"(?m)^( +acc = tl\.dot\(.*)\)$", r"\1, out_dtype=tl.float64)", text)
        inputs = {name: x.numpy() for name, x in widened(self.inputs).items()}
        return _interpreter().submit(_interpreted, text, inputs).result()


class CudaSubject:
    """Its arguments are its inputs, one output, and numbers."""

    def __init__(self, name, text, inputs, reference, grid, block, numbers):
        self.name, self.text, self.inputs, self.reference = name, text, inputs, reference
        self._sizes, self._numbers = (grid, block), numbers
        self._shape = reference(**widened(inputs))["y"].shape
        self.body = re.search(rf"(?s)void {name}\(.*?\n(.*?)\n}}", text).span(1)

    def _launch(self, kernel, dtype, **inputs):
        y = torch.empty(self._shape, dtype=dtype)
        kernel(*self._sizes, (*inputs.values(), y, *self._numbers))
        return {"y": y}

    def built(self, text):
        return partial(self._launch, zeroulp.cuda_kernel(text, self.name), torch.float32)

    def in_float64(self, text):
        """On the executor, with no shadows."""
        for pattern, new in _CUDA_IN_FLOAT64:
            text = re.sub(pattern, new, text)
        with zeroulp.simulate(checks=False):
            outputs = self._launch(
                zeroulp.cuda_kernel(text, self.name), torch.float64, **widened(self.inputs)
            )
            return {name: y.numpy() for name, y in outputs.items()}


def _captured_cuda(name):
    given, launch = _captured(name)
    inputs = {x["tensor"]: given[x["tensor"]] for x in launch["args"] if x.get("tensor") in given}
    numbers = [x.get("i32", x.get("f32")) for x in launch["args"] if "tensor" not in x]
    text, reference = (
        (CAPTURED / f"{name}.cu").read_text(),
        imported((CAPTURED / f"{name}.py").read_text()).reference,
    )
    return CudaSubject(name, text, inputs, reference, launch["grid"], launch["block"], numbers)


def subjects():
    normal, text = partial(torch.randn, generator=torch.Generator().manual_seed(0)), OURS.read_text()

    def centred_gelu(x):
        return {"y": torch.nn.functional.gelu(x - x.mean(1, keepdim=True), approximate="tanh")}

    factors = {"a": normal(13, 21).half(), "b": normal(21, 11).half()}
    yield from map(_captured_cuda, ("cuda_rmsnorm", "cuda_softmax"))
    yield CudaSubject("tiled_matmul", text, factors, lambda a, b: {"y": a @ b}, (2, 2), (8, 8), (13, 11, 21))
    yield CudaSubject("scan", text, {"x": normal(5, 100)}, lambda x: {"y": x.cumsum(1)}, 5, 128, (100,))
    yield CudaSubject("centred_gelu", text, {"x": normal(5, 300).half()}, centred_gelu, 5, 64, (300,))
    yield from map(TritonSubject, ("rmsnorm", "layernorm", "softmax", "swiglu", "rope", "quantize_fp8"))
    yield from map(TritonSubject, ("matmul_mma", "attention", "decode_attention"))
