"""Optimizers, with PyTorch's arguments and arithmetic. A step is one kernel for each parameter."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from numbaconv.core import arrays, options
from numbaconv.core.arrays import Array
from numbaconv.core.formulas import Formula, updates
from numbaconv.functional import elementwise
from numbaconv.functional.elementwise import SETTING_LENGTH
from numbaconv.nn import state
from numbaconv.nn.parameter import Parameter


class UpdateRule(NamedTuple):
    formula: Formula  # takes the data, the gradient, the states, and then the settings
    states: int  # how many arrays it keeps for each parameter, such as a momentum
    settings: tuple[float, ...]


@dataclass
class Cohort:
    """Parameters that have taken the same steps, and so share their settings and step count."""

    params: list[Parameter]
    steps: int = 0
    rows: dict[tuple, list[Array]] = field(default_factory=dict)  # by dtype and device
    written: tuple[float, ...] = ()  # the settings in the rows
    counters: tuple[float, ...] = ()  # for new rows, if they are known better than from `steps`

    def read_counters(self) -> tuple[float, ...]:
        """From the device, since a CUDA graph's steps are counted only there."""
        for rows in self.rows.values():
            return tuple(float(row[0]) for row in rows[len(self.written) :])
        return self.counters

    def keep_only(self, params: set[Parameter]) -> "Cohort":
        """Return the others, as a cohort of their own."""
        others = [parameter for parameter in self.params if parameter not in params]
        self.params = [parameter for parameter in self.params if parameter in params]
        rows = {place: [*map(arrays.copy_of, each)] for place, each in self.rows.items()}
        return Cohort(others, self.steps, rows, self.written, self.counters)


class Optimizer(ABC):
    """`lr` may be changed between steps.

    The settings lie beside the parameters and are written only when they change, so that a step
    copies nothing from the host, and one that a CUDA graph replays sees a new `lr`.
    """

    _setting_names: tuple[str, ...]  # the attributes that `_configure` takes, in order
    _state_names: tuple[str, ...]  # of the arrays that it may keep for each parameter

    def __init__(self, params: Iterable[Parameter], *settings: Any) -> None:
        given = list(params) if isinstance(params, Iterable) else [None]
        if not given or not all(isinstance(each, Parameter) for each in given):
            raise TypeError("params must be one or more Parameters, such as model.parameters()")
        self.params = list(dict.fromkeys(given))
        self._states: dict[Parameter, list[Array]] = {}
        self._cohorts: list[Cohort] = []
        self._configure(*settings)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if "_cohorts" not in stored:  # in the first release, all parameters took every step
            shared = [stored.pop(name) for name in ("steps", "_rows", "_written")]
            stored["_cohorts"] = [Cohort([*stored["params"]], *shared)]
        vars(self).update(stored)

    @abstractmethod
    def _configure(self, *settings: Any, **_: Any) -> None:
        """Check the settings, and keep them."""

    @abstractmethod
    def _rule(self, steps: int) -> UpdateRule:
        """The rule for a parameter that has taken so many steps."""

    def _counters(self, steps: int) -> tuple[float, ...]:
        """More settings, which `_advance` updates on the device before each step."""
        return ()

    def _advance(self, rows: list[Array], device: str | None) -> None:  # noqa: B027
        pass

    @property
    def lr(self) -> float:
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = options.number("lr", value)
        for cohort in self._cohorts:
            self._write_settings(cohort)

    def zero_grad(self) -> None:
        for parameter in self.params:
            parameter.clear_gradient()

    def step(self) -> None:
        """A parameter with no gradient since `zero_grad` stays as it is, and so does its state."""
        stepping = {parameter for parameter in self.params if parameter.has_gradient()}
        for parameter in stepping:
            _check(parameter)
        known = {parameter for cohort in self._cohorts for parameter in cohort.params}
        if new := [parameter for parameter in dict.fromkeys(self.params) if parameter not in known]:
            self._cohorts.append(Cohort(new))
        for cohort in [each for each in self._cohorts if not stepping.isdisjoint(each.params)]:
            if not stepping.issuperset(cohort.params):
                self._cohorts.append(cohort.keep_only(stepping))
            self._step(cohort)

    def state_dict(self) -> dict[str, np.ndarray]:
        """NumPy copies of the settings and, by each parameter's number, of its state."""
        entries = {name: np.array(getattr(self, name)) for name in self._setting_names}
        cohorts = {parameter: each for each in self._cohorts for parameter in each.params}
        for number, parameter in enumerate(self.params):
            cohort = cohorts.get(parameter, Cohort([]))
            entries[f"{number}.steps"] = np.array(cohort.steps, np.int64)
            entries[f"{number}.counters"] = np.array(
                cohort.read_counters() or self._counters(cohort.steps)
            )
            for name, array in zip(
                self._state_names, self._states.get(parameter, ()), strict=False
            ):
                entries[f"{number}.{name}"] = np.array(arrays.to_host(array), order="C")
        return entries

    def load_state_dict(self, state_dict: Mapping[str, Array]) -> None:
        """Go on from there, with its settings. If any does not fit, raise and change nothing."""
        new = copy(self)
        new._cohorts, new._states = [], {}
        targets = {key: each.astype(float) for key, each in new.state_dict().items()}
        for number, parameter in enumerate(self.params):
            keys = [f"{number}.{name}" for name in self._state_names]
            if isinstance(state_dict, Mapping) and any(key in state_dict for key in keys):
                dtype = arrays.sum_dtype(parameter.data.dtype)
                new._states[parameter] = [arrays.empty_like(parameter.data, dtype) for _ in keys]
                targets.update(zip(keys, new._states[parameter], strict=True))
        state.load(targets, state_dict, owner="optimizer")
        new._configure(*(targets[name].tolist() for name in self._setting_names))
        cohorts: dict[tuple, Cohort] = {}
        for number, parameter in enumerate(self.params):
            steps = int(options.number("steps", targets[f"{number}.steps"].item()))
            counters = tuple(targets[f"{number}.counters"].tolist())
            cohort = cohorts.setdefault((steps, counters), Cohort([], steps, counters=counters))
            cohort.params.append(parameter)
        vars(self).update(vars(new), _cohorts=[*cohorts.values()])

    def _step(self, cohort: Cohort) -> None:
        self._write_settings(cohort)
        rule = self._rule(cohort.steps)
        counters = cohort.counters or self._counters(cohort.steps)
        earlier, cohort.rows, cohort.counters = cohort.rows, {}, ()
        for parameter in cohort.params:
            data, device = parameter.data, parameter.kernels.device
            dtype = arrays.sum_dtype(data.dtype)
            place = dtype, data.device.id if arrays.on_gpu(data) else None
            if place not in cohort.rows:
                cohort.rows[place] = earlier.get(place) or [
                    arrays.beside(data, np.full(SETTING_LENGTH, value, dtype))
                    for value in rule.settings + counters
                ]
                self._advance(cohort.rows[place], device)
            # The model may have moved since the last step.
            kept = [arrays.beside(data, each) for each in self._states.get(parameter, ())]
            kept += [arrays.zeros_like(data, dtype) for _ in range(rule.states - len(kept))]
            self._states[parameter] = kept
            used = kept[: rule.states]
            operands, results = [data, parameter.grad, *used], [data, *used]
            elementwise.update(rule.formula, operands, cohort.rows[place], results, device)
        cohort.steps += 1
        self._write_settings(cohort)

    def _write_settings(self, cohort: Cohort) -> None:
        settings = self._rule(cohort.steps).settings
        if len(settings) != len(cohort.written):
            cohort.counters, cohort.rows = cohort.read_counters(), {}
        for rows in cohort.rows.values():
            for row, value, written in zip(rows, settings, cohort.written, strict=False):
                if value != written:
                    with arrays.device_of(row):
                        row[...] = value
        cohort.written = settings


class SGD(Optimizer):
    """Stochastic gradient descent, optionally with momentum and weight decay."""

    _setting_names = "lr", "momentum", "dampening", "weight_decay", "nesterov"
    _state_names = ("velocity",)

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        settings = lr, momentum, dampening, weight_decay, options.flag("nesterov", nesterov)
        super().__init__(params, *settings)

    def _configure(
        self, lr: float, momentum: float, dampening: float, weight_decay: float, nesterov: bool
    ) -> None:
        self._lr = options.number("lr", lr)
        self.momentum = options.number("momentum", momentum)
        self.dampening = options.number("dampening", dampening, 1)
        self.weight_decay = options.number("weight_decay", weight_decay)
        self.nesterov = bool(nesterov)
        if nesterov and (dampening or not momentum):
            raise ValueError("nesterov needs a momentum and no dampening")

    def _rule(self, steps: int) -> UpdateRule:
        if not self.momentum:
            return UpdateRule(updates.sgd, 0, (self.weight_decay, self.lr))
        undamped = 1 - self.dampening if steps else 1
        rates = (self.lr * self.momentum, self.lr) if self.nesterov else (self.lr, 0)
        settings = self.weight_decay, self.momentum, undamped, *rates
        return UpdateRule(updates.sgd_with_momentum, 1, settings)


class Adam(Optimizer):
    """Adam. `weight_decay` is added to the gradient."""

    _setting_names = "lr", "betas", "eps", "weight_decay"
    _state_names = "mean", "mean_square"

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def _configure(
        self, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> None:
        self._lr = options.number("lr", lr)
        self.weight_decay = options.number("weight_decay", weight_decay)
        if np.shape(betas) != (2,) or 1 in [options.number("betas", beta, 1) for beta in betas]:
            raise ValueError(f"betas must be two numbers below 1, got {betas!r}")
        self.betas, self.eps = tuple(map(float, betas)), options.number("eps", eps)

    def _rule(self, steps: int) -> UpdateRule:
        weights = (1 - beta for beta in self.betas)
        return UpdateRule(updates.adam, 2, (*self._decay, self.lr, self.eps, *weights))

    @property
    def _decay(self) -> tuple[float, float]:
        """How much of the data joins the gradient, and how much of it is retained."""
        return self.weight_decay, 1

    def _counters(self, steps: int) -> tuple[float, ...]:
        return tuple(1 - beta**steps for beta in self.betas)

    def _advance(self, rows: list[Array], device: str | None) -> None:
        for weight, share in zip(rows[-4:-2], rows[-2:], strict=True):
            elementwise.update(updates.approach_one, [share], [weight], [share], device)


class AdamW(Adam):
    """Adam, but each step shrinks the data by `lr * weight_decay`, apart from the gradient."""

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    @property
    def _decay(self) -> tuple[float, float]:
        return 0, 1 - self.lr * self.weight_decay

    def state_dict(self) -> dict[str, np.ndarray]:
        """With one more key, so that it and `Adam` refuse each other's."""
        return super().state_dict() | {"decoupled_weight_decay": np.array(1)}


def _check(parameter: Parameter) -> None:
    data, grad = parameter.data, parameter.grad
    if not arrays.is_float(data.dtype) or not (arrays.on_gpu(data) or data.flags.writeable):
        raise ValueError("a parameter's data must be a writable array of floats")
    if grad.shape != data.shape:
        raise ValueError(f"a parameter has shape {data.shape}, but its grad has {grad.shape}")
