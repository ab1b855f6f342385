"""The elements that PyTorch's operations store, between a kernel's launches."""

from typing import Any

import torch

from zeroulp.conformance.observe.host import to_numpy
from zeroulp.conformance.verifying.callers import calling_line
from zeroulp.conformance.verifying.runs import PLAIN_POISON
from zeroulp.conformance.verifying.torch_kernel import ALLOCATE, Poisoning
from zeroulp.conformance.verifying.torch_operations import Operation, tensors_in
from zeroulp.simulator.ptx.traffic.ledger import Ledger


class Storing(Poisoning):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__(PLAIN_POISON)
        self._ledger = ledger

    def run(self, operation: Operation) -> Any:
        result = super().run(operation)
        if operation.is_view:
            return result
        place = None if operation.packet in ALLOCATE else calling_line()
        given = {x.untyped_storage().data_ptr() for x in operation.tensors}
        for storage in (x.untyped_storage() for x in tensors_in(result) if x.is_cpu):
            if (start := storage.data_ptr()) not in given:
                self._ledger.note_new(start, start + storage.nbytes(), place)
        for x in operation.written:
            if place:
                self._ledger.note_written(
                    to_numpy("a tensor", torch.view_as_real(x) if x.is_complex() else x), place
                )
        return result
