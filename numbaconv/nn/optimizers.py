"""Optimizers, with PyTorch's arguments and arithmetic. A step is one kernel for each parameter."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from numbaconv import arrays, formulas, options
from numbaconv.formulas import Formula
from numbaconv.functional import cellwise
from numbaconv.nn.layer import Parameter

SETTING_LENGTH = 256  # kernels read a setting as a row of equal values


class Optimizer(ABC):
    """`lr` may be changed between steps.

    The settings lie beside the parameters and are written only when they change, so that a step
    copies nothing from the host, and one that a CUDA graph replays sees a new `lr`.
    """

    def __init__(self, params: Iterable[Parameter], lr: float, weight_decay: float) -> None:
        given = list(params) if isinstance(params, Iterable) else [None]
        if not given or not all(isinstance(each, Parameter) for each in given):
            raise TypeError("params must be one or more Parameters, such as model.parameters()")
        self.params = list(dict.fromkeys(given))
        self._lr = options.number("lr", lr)
        self.weight_decay = options.number("weight_decay", weight_decay)
        self.steps = 0
        self._states: dict[Parameter, list[Any]] = {}
        self._rows: dict[tuple, list[Any]] = {}  # by dtype and device
        self._written: tuple[float, ...] = ()

    @abstractmethod
    def _rule(self) -> tuple[Formula, int, tuple[float, ...]]:
        """The next step's formula, the arrays that it keeps for a parameter, and its settings."""

    def _counters(self) -> tuple[float, ...]:
        """More settings, which `_advance` updates on the device before each step."""
        return ()

    def _advance(self, rows: list[Any], device: str | None) -> None:  # noqa: B027
        pass

    @property
    def lr(self) -> float:
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = options.number("lr", value)
        self._write_settings()

    def zero_grad(self) -> None:
        for parameter in self.params:
            with arrays.device_of(parameter.grad):
                parameter.grad[...] = 0

    def step(self) -> None:
        for parameter in self.params:
            _check(parameter)
        self._write_settings()
        (formula, kept, settings), earlier, self._rows = self._rule(), self._rows, {}
        for parameter in self.params:
            data, device = parameter.data, parameter.kernels.device
            dtype = arrays.sum_dtype(data.dtype)
            place = dtype, data.device.id if arrays.on_gpu(data) else None
            if place not in self._rows:
                self._rows[place] = earlier.get(place) or [
                    arrays.beside(data, np.full(SETTING_LENGTH, value, dtype))
                    for value in settings + self._counters()
                ]
                self._advance(self._rows[place], device)
            # The model may have moved since the last step.
            state = [arrays.beside(data, each) for each in self._states.get(parameter, ())]
            state += [arrays.zeros_like(data, dtype) for _ in range(kept - len(state))]
            self._states[parameter] = state
            operands, results = [data, parameter.grad, *state[:kept]], [data, *state[:kept]]
            cellwise.update(formula, operands, self._rows[place], results, device)
        self.steps += 1
        self._write_settings()

    def _write_settings(self) -> None:
        *_, settings = self._rule()
        if len(settings) != len(self._written):
            self._rows = {}
        for rows in self._rows.values():
            for row, value, written in zip(rows, settings, self._written, strict=False):
                if value != written:
                    with arrays.device_of(row):
                        row[...] = value
        self._written = settings


class SGD(Optimizer):
    """Stochastic gradient descent, optionally with momentum and weight decay."""

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(params, lr, weight_decay)
        self.momentum = options.number("momentum", momentum)
        self.dampening = options.number("dampening", dampening, 1)
        self.nesterov = options.flag("nesterov", nesterov)
        if nesterov and (dampening or not momentum):
            raise ValueError("nesterov needs a momentum and no dampening")

    def _rule(self) -> tuple[Formula, int, tuple[float, ...]]:
        if not self.momentum:
            return formulas.descend, 0, (self.weight_decay, self.lr)
        undamped = 1 - self.dampening if self.steps else 1
        rates = (self.lr * self.momentum, self.lr) if self.nesterov else (self.lr, 0)
        settings = self.weight_decay, self.momentum, undamped, *rates
        return formulas.descend_with_momentum, 1, settings


class Adam(Optimizer):
    """Adam. `weight_decay` is added to the gradient."""

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr, weight_decay)
        if np.shape(betas) != (2,) or 1 in [options.number("betas", beta, 1) for beta in betas]:
            raise ValueError(f"betas must be two numbers below 1, got {betas!r}")
        self.betas, self.eps = tuple(map(float, betas)), options.number("eps", eps)

    def _rule(self) -> tuple[Formula, int, tuple[float, ...]]:
        weights = (1 - beta for beta in self.betas)
        return formulas.adam, 2, (self.weight_decay, self.lr, self.eps, *weights)

    def _counters(self) -> tuple[float, ...]:
        return tuple(1 - beta**self.steps for beta in self.betas)

    def _advance(self, rows: list[Any], device: str | None) -> None:
        for weight, share in zip(rows[-4:-2], rows[-2:], strict=True):
            cellwise.update(formulas.approach_one, [share], [weight], [share], device)


def _check(parameter: Parameter) -> None:
    data, grad = parameter.data, parameter.grad
    if not arrays.is_float(data.dtype) or not (arrays.on_gpu(data) or data.flags.writeable):
        raise ValueError("a parameter's data must be a writable array of floats")
    if grad.shape != data.shape:
        raise ValueError(f"a parameter has shape {data.shape}, but its grad has {grad.shape}")
