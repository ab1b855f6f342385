"""Inductor's Triton kernels for a function and its gradients, made with or without a GPU.

The function is traced on the CPU and lowered for an H100. Each kernel takes Inductor's first configuration.
"""

import linecache
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_heuristics import GridExpr
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from zeroulp.conformance.observe.simulated.h100 import H100

GPU = torch.device("cuda", 0)
_sources = {}


def run_compiled(label, function, inputs):
    if label not in _sources:
        layouts = [torch.zeros(x.shape, dtype=x.dtype) for x in inputs]
        with _allowing_atomics():
            graph = _traced(function, layouts)
            with torch._C.DisableTorchFunction():  # or `simulate` would put its fake tensors on the CPU
                _sources[label] = _lowered(graph, layouts)
    return _loaded(label, _sources[label])([x.detach() for x in inputs])


@contextmanager
def _allowing_atomics():
    """In deterministic mode, Inductor leaves scattered sums to PyTorch."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("default")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def _traced(function, inputs):
    def with_gradients(*inputs):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        if not (y := function(*inputs)).requires_grad:
            return (y,)
        return y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], y.detach())

    graph = make_fx(with_gradients, select_decomp_table(), tracing_mode="fake")(*inputs)
    graph = make_fx(torch.func.functionalize(graph), select_decomp_table(), tracing_mode="fake")(*inputs)
    for node in graph.graph.nodes:
        node.meta.clear()
        if "device" in node.kwargs:
            node.update_kwarg("device", GPU)
    view_to_reshape(graph)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def _with_an_h100():
    stack = ExitStack()
    if not torch._C._has_cuda or not torch._C._cuda_getDeviceCount():
        for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
            stack.enter_context(mock.patch.object(owner, "get_device_properties", return_value=H100))
            stack.enter_context(mock.patch.object(owner, "current_device", return_value=0))
        stack.enter_context(mock.patch("torch._inductor.scheduler.has_triton", return_value=True))
    return stack


def _lowered(graph, inputs):
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with mode:
        fakes = [torch.empty(x.shape, dtype=x.dtype, device=GPU) for x in inputs]
    FakeTensorProp(graph, mode).propagate_dont_convert_inputs(*fakes)
    settings = {"compile_threads": 1, "size_asserts": False, "alignment_asserts": False}
    with _with_an_h100(), config.patch(settings), V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
        lowering = GraphLowering(graph, example_inputs=fakes, shape_env=mode.shape_env, is_inference=True)
        with V.set_graph_handler(lowering):
            lowering.run(*fakes)
            return lowering.codegen()[0].value


class _Kernel:
    """Launches what Inductor wrote as a plain Triton kernel."""

    def __init__(self, label, name, source, device_str):
        path = f"inductor.{label}.{name}"
        module = ModuleType(f"inductor.{label}")
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
        module.__file__ = path
        with config.patch(force_disable_caches=True):
            exec(compile(source, path, "exec"), vars(module))
        self._tuner = getattr(module, name)

    def run(self, *args, stream):
        tuner, chosen = self._tuner, self._tuner.configs[0]
        named = dict(zip(tuner.fn.arg_names, args, strict=False))
        grid = GridExpr.from_meta(tuner.inductor_meta, chosen).eval_slow(named | chosen.kwargs)
        sizes = {name: x for name, x in chosen.kwargs.items() if name in tuner.fn.arg_names}
        tuner.fn[grid](
            *args,
            **sizes,
            num_warps=chosen.num_warps,
            num_stages=chosen.num_stages,
            debug=True,
            sanitize_overflow=False,
        )


def _loaded(label, source):
    """The module's `call`, with our own launcher and allocator in place of those that it would import."""
    names = {
        "async_compile": SimpleNamespace(triton=partial(_Kernel, label), wait=lambda names: None),
        "empty_strided_cuda": lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2], device=GPU),
        "get_raw_stream": lambda device: 0,
        "__name__": "inductor_output",
    }
    replaced = "async_compile =", "empty_strided_cuda =", "from torch._C import _cuda"
    exec("\n".join(line for line in source.splitlines() if not line.startswith(replaced)), names)
    return names["call"]
