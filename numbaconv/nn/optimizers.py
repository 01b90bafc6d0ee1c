"""Optimizers, with PyTorch's arguments and arithmetic. A step is one kernel for each parameter."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from math import sqrt
from typing import Any

import numpy as np

from numbaconv import arrays, formulas, options
from numbaconv.formulas import Formula
from numbaconv.functional import cellwise
from numbaconv.nn.layer import Parameter

SETTING_LENGTH = 256  # kernels read a setting as a row of equal values


class Optimizer(ABC):
    """`lr` may be changed between steps."""

    def __init__(self, params: Iterable[Parameter], lr: float, weight_decay: float) -> None:
        given = list(params) if isinstance(params, Iterable) else [None]
        if not given or not all(isinstance(each, Parameter) for each in given):
            raise TypeError("params must be one or more Parameters, such as model.parameters()")
        self.params = list(dict.fromkeys(given))
        self.lr = options.number("lr", lr)
        self.weight_decay = options.number("weight_decay", weight_decay)
        self.steps = 0
        self._states: dict[Parameter, list[Any]] = {}

    @abstractmethod
    def _rule(self, rate: float) -> tuple[Formula, int, tuple[float, ...]]:
        """The next step's formula, the arrays that it keeps for a parameter, and its settings."""

    def zero_grad(self) -> None:
        for parameter in self.params:
            with arrays.device_of(parameter.grad):
                parameter.grad[...] = 0

    def step(self) -> None:
        formula, kept, values = self._rule(options.number("lr", self.lr))
        for parameter in self.params:
            _check(parameter)
        rows: dict[tuple, list[Any]] = {}
        for parameter in self.params:
            data, device = parameter.data, parameter.kernels.device
            dtype = arrays.sum_dtype(data.dtype)
            if (place := (dtype, data.device.id if arrays.on_gpu(data) else None)) not in rows:
                table = np.repeat(np.array(values, dtype)[:, None], SETTING_LENGTH, axis=1)
                rows[place] = list(arrays.beside(data, table))
            # The model may have moved since the last step.
            state = [arrays.beside(data, each) for each in self._states.get(parameter, ())]
            state += [arrays.zeros_like(data, dtype) for _ in range(kept - len(state))]
            self._states[parameter] = state
            operands, results = [data, parameter.grad, *state[:kept]], [data, *state[:kept]]
            cellwise.update(formula, operands, rows[place], results, device)
        self.steps += 1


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

    def _rule(self, rate: float) -> tuple[Formula, int, tuple[float, ...]]:
        if not self.momentum:
            return formulas.descend, 0, (self.weight_decay, rate)
        undamped = 1 - self.dampening if self.steps else 1
        rates = (rate * self.momentum, rate) if self.nesterov else (rate, 0)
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

    def _rule(self, rate: float) -> tuple[Formula, int, tuple[float, ...]]:
        # The averages start at zero. Correcting the settings for that spares two divisions a cell.
        mean_share, square_share = (1 - beta ** (self.steps + 1) for beta in self.betas)
        corrected = self.eps * sqrt(square_share), rate * sqrt(square_share) / mean_share
        return formulas.adam, 2, (self.weight_decay, *(1 - beta for beta in self.betas), *corrected)


def _check(parameter: Parameter) -> None:
    data, grad = parameter.data, parameter.grad
    if data.dtype.kind != "f" or not (arrays.on_gpu(data) or data.flags.writeable):
        raise ValueError("a parameter's data must be a writable array of floats")
    if grad.shape != data.shape:
        raise ValueError(f"a parameter has shape {data.shape}, but its grad has {grad.shape}")
