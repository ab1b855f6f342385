"""PyTorch's operations, as a dispatch mode sees them, and the same in float64."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map


class Operation:
    def __init__(self, func: Any, args: Any, kwargs: Any) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs or {}

    def __call__(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    @property
    def packet(self) -> Any:
        """The operator, whichever overload this is."""
        return self.func.overloadpacket

    @property
    def tensors(self) -> list[Any]:
        return tensors_in((self.args, self.kwargs))

    @property
    def read(self) -> list[Any]:
        """The tensors whose values it may use. `zeros_like` and `new_empty` take only a layout."""
        aten = torch.ops.aten
        like = aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like
        new = aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full
        return [] if self.packet in (*like, *new) else self.tensors

    @property
    def written(self) -> list[Any]:
        """The arguments that it changes."""
        formal = self.func._schema.arguments
        given = dict(zip((x.name for x in formal), self.args, strict=False)) | self.kwargs
        return tensors_in([given.get(x.name) for x in formal if x.alias_info and x.alias_info.is_write])

    @property
    def is_view(self) -> bool:
        """Whether it neither reads nor writes a value."""
        aten = torch.ops.aten
        return (
            self.func.is_view
            or torch.Tag.inplace_view in self.func.tags
            or self.packet in (aten._unsafe_view, aten.set_, aten.resize_)
        )

    @property
    def is_random(self) -> bool:
        """Attention is tagged so for its dropout, which a CPU does with other operations."""
        is_attention = self.packet is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return torch.Tag.nondeterministic_seeded in self.func.tags and not is_attention

    def widened(
        self, of_tensor: Callable[[Any], Any], of_number: Callable[[float], float] = float
    ) -> "Operation":
        """With float64 for each float type that it names, and with each tensor replaced, once."""
        replaced: dict[int, Any] = {}

        def change(x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                if id(x) not in replaced:
                    replaced[id(x)] = of_tensor(x)
                return replaced[id(x)]
            if isinstance(x, float):
                return of_number(x)
            return wide_type(x) if isinstance(x, torch.dtype) else x

        return Operation(self.func, *tree_map(change, (self.args, self.kwargs)))


def tensors_in(x: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(x) if isinstance(leaf, torch.Tensor)]


def is_plain(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta


def wide_type(dtype: Any) -> Any:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def is_narrow(x: Any) -> bool:
    return bool(x.dtype != wide_type(x.dtype))


def may_be_rounded(x: Any) -> bool:
    """Whether it is of a narrow float type, and holds more than whole numbers."""
    if not is_narrow(x):
        return False
    parts = torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x.detach()
    return bool(parts.double().frac().nan_to_num().any())


@contextmanager
def float64_by_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class Watcher(TorchDispatchMode):  # type: ignore[misc]
    """Gets each of PyTorch's own operations, those inside a library's operator and compiled code too."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled inside `simulate()`, and to be skipped it would import Dynamo, for seconds."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def run(self, operation: Operation) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        operation = Operation(func, args, kwargs)
        if isinstance(func, torch._ops.HigherOrderOperator):  # as round a kernel, from `wrap_triton`
            with self:
                return func.py_kernels[torch.DispatchKey.CompositeExplicitAutograd](*args, **operation.kwargs)
        with torch._C.DisableTorchFunction():
            if not all(map(is_plain, operation.tensors)):
                return operation()
            if func.namespace == "aten":
                return self.run(operation)
        with self:
            return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **operation.kwargs)
