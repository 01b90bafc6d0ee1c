"""Count a module's work and memory, operator by operator.

PyTorch frees a storage when its last tensor goes, whether real or fake. So an `Allocation` that
lives just as long tells the ledger how much memory is in use.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from numbaconv.profiling.ledger import Allocation, Ledger, Work
from numbaconv.profiling.pytorch import arithmetic, scratch
from numbaconv.profiling.pytorch.copies import ModelCopy, tensors_in
from numbaconv.profiling.pytorch.fields import FieldTracker
from numbaconv.profiling.pytorch.hooks import BACKWARD, INFERENCE, TRAINING, OperatorHooks, Site
from numbaconv.profiling.report import LayerReport
from numbaconv.torch import internals


class OperatorCounter(OperatorHooks):
    def __init__(self, copy: ModelCopy) -> None:
        super().__init__(copy)
        self._measures_scratch = not copy.is_fake and not internals.is_profiling()
        self._ledger, self._fields = Ledger(), FieldTracker()
        self._memory: WeakKeyDictionary[UntypedStorage, Allocation] = WeakKeyDictionary()
        self._rows: dict[Site, LayerReport] = {}
        self._order: list[Site] = []
        self._works: dict[tuple[Site, str], Work] = defaultdict(Work)
        self._used: dict[Site, set[UntypedStorage]] = defaultdict(set)  # of parameters
        self._saved: dict[Site | None, dict[int, int]] = defaultdict(dict)  # bytes, by storage
        parameters = [*copy.model.parameters()]
        self._parameters = {each.untyped_storage(): each for each in parameters}
        self._resident = {each.untyped_storage() for each in (*parameters, *copy.model.buffers())}
        self._note_memory([*parameters, *copy.model.buffers()])

        self.totals = {
            "parameters": sum(each.numel() for each in parameters),
            "parameter_bytes": sum(each.nbytes for each in parameters),
            "inference_peak_bytes": self._peak_of(INFERENCE),
        }
        with torch.autograd.graph.saved_tensors_hooks(self._note_saved, lambda tensor: tensor):
            self.totals["training_peak_bytes"] = self._peak_of(TRAINING)
        saved = {key: size for each in self._saved.values() for key, size in each.items()}
        self.totals["saved_bytes"] = sum(saved.values())

    def _peak_of(self, pass_: str) -> int:
        inputs = self.inputs_for(pass_)
        self._note_memory(tensors_in(inputs))
        self._ledger.peak_bytes, self._next_place = self._ledger.live_bytes, 0
        if pass_ == INFERENCE:
            self._fields.start(tensors_in(inputs))
        (self.infer if pass_ == INFERENCE else self.train)(inputs)
        return self._ledger.peak_bytes

    def rows(self) -> dict[Site, LayerReport]:
        """The calls that do any work, and the last of a layer that does none, such as `Flatten`."""
        for site, row in self._rows.items():
            parameters = [self._parameters[each] for each in self._used[site]]
            row.parameters = sum(each.numel() for each in parameters)
            row.parameter_bytes = sum(each.nbytes for each in parameters)
            row.forward, row.backward = self._works[site, INFERENCE], self._works[site, BACKWARD]
            row.saved_bytes = sum(self._saved[site].values())
        shown = {
            site
            for site, row in self._rows.items()
            if row.forward.moved_bytes or row.backward.moved_bytes or row.saved_bytes
        }
        busy = {site[:2] for site in shown}
        idle = {site[:2]: site for site in self._order if site[:2] not in busy}
        shown |= {site for site in idle.values() if site.name in self.leaves}
        return {site: self._rows[site] for site in self._order if site in shown}

    def run_operator(self, site: Site, operator: Any, args: tuple, kwargs: dict) -> Any:
        run = partial(operator, *args, **kwargs)
        result, scratch_bytes = scratch.measured(run) if self._measures_scratch else (run(), None)
        operands, results = tensors_in((args, kwargs)), tensors_in(result)
        self._note_memory(results)
        if self.pass_ == INFERENCE:
            self._fields.follow(operator, args, kwargs, results)
        if operator.is_view or not results or _only_stores_gradient():
            return result
        if self.pass_ != BACKWARD:
            self._used[site] |= self._parameters.keys() & set(_storages(operands))
        work = arithmetic.work_of(operator, args, kwargs, results)
        if scratch_bytes is None:
            scratch_bytes = scratch.estimated(operator, args, kwargs, results)
        work.workspace_bytes += scratch_bytes
        Allocation(self._ledger, work.workspace_bytes)
        self._works[site, self.pass_].add(work)
        return result

    def after_call(self, site: Site, results: list[Tensor]) -> None:
        if site in self._rows:
            self._next_place = self._order.index(site) + 1
        elif results:  # a call that only training makes goes where it comes
            y = results[0]
            self._order.insert(self._next_place, site)
            self._next_place += 1
            size = 0 if self.pass_ == TRAINING else sum(map(arithmetic.bytes_of, results))
            field = self._fields.sizes_of(y)
            shape = () if y.is_nested else tuple(y.shape)
            self._rows[site] = LayerReport(site.name, site.kind, shape, size, field, 0, 0, Work())

    def gradients_for(self, outputs: list[Tensor]) -> list[Tensor]:
        self._note_memory(gradients := super().gradients_for(outputs))
        return gradients

    def _note_memory(self, tensors: Iterable[Tensor]) -> None:
        for storage in _storages(tensors):
            if storage not in self._memory:
                self._memory[storage] = Allocation(self._ledger, storage.nbytes())

    def _note_saved(self, tensor: Tensor) -> Tensor:
        with internals.without_function_modes():
            for storage in set(_storages([tensor])) - self._resident:
                self._saved[self.site][id(storage)] = storage.nbytes()
            return tensor.detach()  # a result that saved itself would never be freed


def _storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    return [each.untyped_storage() for each in tensors if internals.has_storage(each)]


def _only_stores_gradient() -> bool:
    node = internals.running_autograd_node()
    return node is not None and node.kind == "AccumulateGrad"
