"""Time a module's operators, and compare its convolutions on numbaconv with PyTorch's."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from numbaconv.profiling.checking import relative_error
from numbaconv.profiling.pytorch.copies import ModelCopy
from numbaconv.profiling.pytorch.hooks import BACKWARD, INFERENCE, TRAINING, OperatorHooks, Site
from numbaconv.profiling.report import LayerReport, Seconds
from numbaconv.profiling.timing import repeat
from numbaconv.torch.choice import pytorchs_convolution
from numbaconv.torch.conversion import is_accelerated, undo_accelerate
from numbaconv.torch.internals import tree_map_only
from numbaconv.torch.operators import OPERATORS
from numbaconv.torch.translation import translate

Rows = dict[Site, LayerReport]


def measure(copy: ModelCopy, rows: Rows) -> None:
    own = None
    if any(map(is_accelerated, copy.model.modules())):
        _time(own := Timer(copy))
        undo_accelerate(copy.model)
    pytorch, numbaconv = Timer(copy), Timer(copy, uses_kernels=True)
    _time(pytorch, numbaconv)
    for site, row in rows.items():
        row.forward_seconds, row.backward_seconds = (own or pytorch).seconds_of(site)
        if site in numbaconv.convolutions:
            row.on_pytorch, row.on_numbaconv = pytorch.seconds_of(site), numbaconv.seconds_of(site)


def check(copy: ModelCopy, rows: Rows) -> None:
    undo_accelerate(copy.model)
    checker = Checker(copy)
    checker.train(checker.inputs_for(TRAINING))
    for site in checker.errors.keys() & rows.keys():
        rows[site].error = checker.errors[site]


def _time(*timers: "Timer") -> None:
    def take_turns(pass_: str) -> None:
        for timer in timers:
            timer.run(pass_)

    for pass_ in INFERENCE, TRAINING:
        repeat(partial(take_turns, pass_))


def _on_kernels(operator: Any, args: tuple, kwargs: dict) -> Callable[[], Any] | None:
    """The same convolution or gradient on numbaconv, in the memory order that PyTorch gives it."""
    kernel = translate(operator, args, kwargs)
    if kernel is None or not kernel.operator.name.startswith("conv"):
        return None
    tensors, options = kernel.operator.split(kernel.arguments)
    x, weight, *_ = tensors[kernel.operator.images - 1 :]
    _, order = pytorchs_convolution(x, weight, options)
    return partial(kernel.operator.run, *kernel.arguments, order)


class Timer(OperatorHooks):
    """Finds each call's best time: the sum of its operators', with none of the Python between."""

    def __init__(self, copy: ModelCopy, uses_kernels: bool = False) -> None:
        super().__init__(copy)
        self._uses_kernels, self.convolutions = uses_kernels, set[Site]()
        self._best: dict[tuple[Site, str], float] = {}

    def seconds_of(self, site: Site) -> Seconds:
        return Seconds(*(self._best.get((site, pass_), 0.0) for pass_ in (INFERENCE, BACKWARD)))

    def run(self, pass_: str) -> None:
        self._seconds: dict[tuple[Site, str], float] = defaultdict(float)
        (self.infer if pass_ == INFERENCE else self.train)(self.inputs_for(pass_))
        for key, seconds in self._seconds.items():
            self._best[key] = min(seconds, self._best.get(key, seconds))

    def run_operator(self, site: Site, operator: Any, args: tuple, kwargs: dict) -> Any:
        # An accelerated module goes round the dispatcher, unless a mode like this one is watching.
        run = partial(OPERATORS[operator].kernel if operator in OPERATORS else operator, *args)
        if self._uses_kernels and (ours := _on_kernels(operator, args, kwargs)):
            run, kwargs = partial(ours), {}
            self.convolutions.add(site)
        start = self._now()
        result = run(**kwargs)
        self._seconds[site, self.pass_] += self._now() - start
        return result

    def _now(self) -> float:
        if self.copy.device.type == "cuda":
            torch.cuda.synchronize(self.copy.device)
        return perf_counter()


class Checker(OperatorHooks):
    """Finds the error of each convolution on numbaconv, against PyTorch in float64."""

    def __init__(self, copy: ModelCopy) -> None:
        super().__init__(copy)
        self.errors: dict[Site, float] = defaultdict(float)

    def run_operator(self, site: Site, operator: Any, args: tuple, kwargs: dict) -> Any:
        if _on_kernels(operator, args, kwargs):
            # A real gradient can cancel to nothing, and then has no relative error to speak of.
            given = (torch.randn_like(args[0]), *args[1:]) if self.pass_ == BACKWARD else args
            ours = _on_kernels(operator, given, kwargs)()  # type: ignore[misc]
            precise = operator(*tree_map_only(Tensor, Tensor.double, given), **kwargs)
            pairs = zip(ours, precise, strict=True) if self.pass_ == BACKWARD else [(ours, precise)]
            for pair in (pair for pair in pairs if pair[0] is not None):
                error = relative_error(*(each.double().numpy(force=True) for each in pair))
                self.errors[site] = max(self.errors[site], error)
        return operator(*args, **kwargs)
