"""Count a model's work and memory in a dry run on fake arrays."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.nn import Layer
from numbaconv.nn.convolution import Convolution
from numbaconv.nn.fusible import is_fusible
from numbaconv.nn.layer import Kept, inferring
from numbaconv.nn.pooling import Pool
from numbaconv.nn.saved import Saved
from numbaconv.profiling.fake_arrays import FakeArray
from numbaconv.profiling.hooks import LayerHooks, SavedVisit, Visit, clone_model, own_parameters
from numbaconv.profiling.ledger import Allocation, Ledger, Work
from numbaconv.profiling.receptive_fields import ReceptiveField
from numbaconv.profiling.report import LayerReport


class DryRun:
    """A copy of a model, and its input, in which every array is fake."""

    def __init__(self, model: Layer, layout: arrays.Layout, device: str) -> None:
        self.ledger = Ledger()
        self.model = clone_model(model, self._resident).to(device)
        self.x = FakeArray.new(self.ledger, *layout)
        self.x.fields = (ReceptiveField.of_input(),) * (self.x.ndim - 2) or None

    def _resident(self, array: Array) -> FakeArray:
        fake = FakeArray.new(self.ledger, array.shape, array.strides, array.dtype)
        fake.memory.is_resident = True
        return fake

    def add_gradients(self) -> None:
        for parameter in self.model.parameters():
            parameter.grad.memory.is_resident = True

    def peaks(self) -> tuple[int, int]:
        """The most memory in use during inference, and during a forward and a backward pass."""
        self.model(self.x)
        inference, self.ledger.peak_bytes = self.ledger.peak_bytes, 0
        self.add_gradients()
        y, saved = self.model.forward(self.x)
        self.model.backward(saved, arrays.empty_like(y, y.dtype))
        return inference, self.ledger.peak_bytes


class WorkCounter(LayerHooks):
    """Fills `rows`: one for each use of a layer that does any work of its own.

    For a check, a user's container has one in any case, since its `backward` may be wrong.
    """

    def __init__(self, dry_run: DryRun, is_for_check: bool) -> None:
        super().__init__(dry_run.model)
        self._is_for_check = is_for_check
        self.ledger = dry_run.ledger
        self.rows: dict[Visit, LayerReport] = {}
        self.saved: set[Allocation] = set()
        self._has_named_layer = False
        self.infer(dry_run.x)
        dry_run.add_gradients()
        self.train(dry_run.x)

    def forward(self, visit: Visit, layer: Layer, run: Callable, x: Array) -> tuple[Array, Kept]:
        with self._counting(visit, layer, x) as work:
            if isinstance(layer, Convolution | Pool) and x.ndim < layer.rank + 2:
                raise ValueError("it is profiled on batches, (batch, channels, *spatial)")
            y, saved = run(x)
            if not isinstance(y, FakeArray):
                raise TypeError("its result must be one array that is computed from its input")
        parameters = [parameter.data for parameter in own_parameters(layer)]
        if not inferring.get():
            kept = set(_allocations(saved))
            self.saved |= kept
            if visit in self.rows:
                self.rows[visit].saved_bytes = sum(memory.nbytes for memory in kept)
        elif work.moved_bytes or parameters or self._is_shown_anyway(layer):
            self.rows[visit] = LayerReport(
                name=visit.name,
                kind=getattr(layer, "kind", None) or _snake_case(type(layer).__name__),
                output_shape=y.shape,
                output_bytes=y.nbytes,
                receptive_field=[field.size for field in y.fields] if y.fields else None,
                parameters=sum(array.size for array in parameters),
                parameter_bytes=sum(array.nbytes for array in parameters),
                forward=work,
            )
        return y, saved

    def backward(self, visit: Visit, layer: Layer, run: Callable, dy: Array) -> Array:
        with self._counting(visit, layer, dy) as work:
            dx = run(dy)
        if visit in self.rows:
            self.rows[visit].backward = work
        return dx

    def _is_shown_anyway(self, layer: Layer) -> bool:
        return not any(layer.children()) or (self._is_for_check and not is_fusible(layer))

    @contextmanager
    def _counting(self, visit: Visit, layer: Layer, array: Array) -> Iterator[Work]:
        outer, self.ledger.work = self.ledger.work, Work()
        try:
            yield self.ledger.work
        except Exception as error:  # a user's layer can raise anything
            if self._has_named_layer:  # a layer further inside is already named
                raise
            self._has_named_layer, kind = True, type(layer).__name__
            where = f"layer {visit.name} ({kind})" if visit.name else kind
            cause = str(error) or type(error).__name__
            raise ValueError(f"{where} cannot take shape {array.shape}: {cause}") from error
        finally:
            self.ledger.work = outer


def _allocations(saved: Kept) -> Iterator[Allocation]:
    """The activations that a layer keeps for itself, not those of the layers inside it."""
    if isinstance(saved, FakeArray):
        if not saved.memory.is_resident:
            yield saved.memory
    elif isinstance(saved, Saved):
        yield from _allocations(saved.kept)
    elif isinstance(saved, tuple | list | dict) and not isinstance(saved, SavedVisit):
        for member in saved.values() if isinstance(saved, dict) else saved:
            yield from _allocations(member)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()
