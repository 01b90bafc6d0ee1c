"""Run a model, and give each of PyTorch's operators to the call that it belongs to.

Hooks on the modules say which one is running, a function mode sees its calls such as `F.linear`,
and a dispatch mode the operators that those come to. Autograd numbers its nodes in the order that
they are made, so the same calls are found again in the backward pass.
"""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from numbaconv.profiling.pytorch.copies import ModelCopy, tensors_in
from numbaconv.torch import internals

INFERENCE, TRAINING, BACKWARD = "inference", "training", "backward"
DECORATIONS = re.compile(r"^_*(adaptive_|native_)?|\dd|_with_indices|_*(\..*)?$")
KINDS = {
    **dict.fromkeys(["mm", "bmm", "addmm", "baddbmm", "einsum", "rmatmul"], "matmul"),
    **dict.fromkeys(["scaled_dot_product_attention", "multi_head_attention_forward"], "attention"),
    **{f"{side}{name}": name for side in "ir" for name in ("add", "sub", "mul")},
    **{"convolution": "conv", "cat": "concat"},
}


class Site(NamedTuple):
    """One call in a model. It is the same in every pass that makes that call."""

    name: str  # of the module
    visit: int  # how often that has run before
    kind: str
    number: int  # among the calls of this kind, in this visit


class _Functions(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(
        self, function: Any, _: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        return self._handle(function, args, kwargs or {})


class _Operators(internals.DispatchMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(
        self, operator: Any, _: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        return self._handle(operator, args, kwargs or {})


class OperatorHooks:
    """Subclasses write `run_operator`, and may write `after_call`."""

    def __init__(self, copy: ModelCopy) -> None:
        self.copy, self.pass_ = copy, INFERENCE
        self.site: Site | None = None  # of the call that is running
        self.leaves: set[str] = set()  # the names of the modules that have no others inside

    def run_operator(self, site: Site, operator: Any, args: tuple, kwargs: dict) -> Any:
        raise NotImplementedError

    def after_call(self, site: Site, results: list[Tensor]) -> None:
        pass

    def inputs_for(self, pass_: str) -> tuple:
        """New tensors, since a model may write to them."""
        learns = pass_ == TRAINING and self.copy.inputs_get_gradients

        def fresh(x: Tensor) -> Tensor:
            return x.detach().requires_grad_(learns and x.is_floating_point()).clone()

        with torch.enable_grad():
            return internals.tree_map_only(Tensor, fresh, self.copy.arguments)

    def infer(self, inputs: tuple) -> None:
        with torch.no_grad():
            self._forward(INFERENCE, inputs)

    def train(self, inputs: tuple) -> None:
        with torch.enable_grad():
            outputs = [y for y in tensors_in(self._forward(TRAINING, inputs)) if y.requires_grad]
        if outputs:
            gradients, self.pass_ = self.gradients_for(outputs), BACKWARD
            with _Operators(self._backward_operator), self._naming_errors(inputs):
                torch.autograd.backward(outputs, gradients)
        self.copy.model.zero_grad()

    def gradients_for(self, outputs: list[Tensor]) -> list[Tensor]:
        return [torch.randn_like(y) for y in outputs]

    def _forward(self, pass_: str, inputs: tuple) -> Any:
        self.pass_, self.site = pass_, None
        self._running: list[tuple[str, int]] = [("", 0)]
        self._counts: Counter[Any] = Counter()
        self._sites: list[Site] = []
        self._node_counts: list[int] = []  # autograd's, at the end of each of those
        for module, is_training in self.copy.modes:  # an exported model refuses `eval()`
            module.training = is_training and pass_ == TRAINING
        operators, functions = _Operators(self._forward_operator), _Functions(self._call)
        with self._module_hooks(), self._naming_errors(inputs), operators, functions:
            return self.copy.model(*inputs)

    @contextmanager
    def _module_hooks(self) -> Iterator[None]:
        names = defaultdict(list)
        for name, module in self.copy.model.named_modules(remove_duplicate=False):
            if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                names[module].append(name)
                self.leaves |= set() if any(module.children()) else {name}
        with ExitStack() as handles:
            for module, own in names.items():
                enter = partial(self._enter, cycle(own))
                handles.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                handles.enter_context(module.register_forward_hook(self._leave))
            yield

    def _enter(self, names: Iterator[str], module: nn.Module, inputs: tuple) -> None:
        name = next(names)
        self._running.append((name, self._counts[name]))
        self._counts[name] += 1
        is_batch_norm = isinstance(module, internals.BatchNorm)
        if is_batch_norm and inputs and inputs[0].numel() == module.num_features:
            module.training = False  # PyTorch refuses the statistics of a single value

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def _call(self, function: Callable, args: tuple, kwargs: dict) -> Any:
        if self.site is not None:
            return function(*args, **kwargs)
        name = DECORATIONS.sub("", getattr(function, "__name__", "call"))
        place = (*self._running[-1], KINDS.get(name, name))
        site = self.site = Site(*place, self._counts[place])
        self._counts[place] += 1
        try:
            result = function(*args, **kwargs)
        finally:
            self.site = None
        self._sites.append(site)
        self._node_counts.append(internals.autograd_nodes_made())
        with internals.without_function_modes():
            self.after_call(site, tensors_in(result) or tensors_in(args[:1]))
        return result

    def _forward_operator(self, operator: Any, args: tuple, kwargs: dict) -> Any:
        if operator.namespace == "prim":  # a question, such as for a fake tensor's device
            return operator(*args, **kwargs)
        if self.site is not None:
            return self.run_operator(self.site, operator, args, kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:  # TorchScript calls no Python function
            return self._forward_operator(operator, args, kwargs)

        run.__name__ = operator.__name__
        with internals.without_function_modes():
            return self._call(run, args, kwargs)

    def _backward_operator(self, operator: Any, args: tuple, kwargs: dict) -> Any:
        node = internals.running_autograd_node()
        if node is None or not self._sites or operator.namespace == "prim":
            return operator(*args, **kwargs)
        number = bisect_right(self._node_counts, node.number)
        if number < len(self._sites):  # else it stores a gradient, or a checkpoint has made it
            self.site = self._sites[number]
        return self.run_operator(self.site or self._sites[-1], operator, args, kwargs)

    @contextmanager
    def _naming_errors(self, inputs: tuple) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a user's module can raise anything
            name = self.site.name if self.pass_ == BACKWARD and self.site else self._running[-1][0]
            kind = type(dict(self.copy.model.named_modules(remove_duplicate=False))[name]).__name__
            where = f"layer {name} ({kind})" if name else kind
            shapes = ", ".join(str(tuple(x.shape)) for x in tensors_in(inputs))
            cause = str(error) or type(error).__name__
            if isinstance(error, internals.NEEDS_VALUES):
                cause = f"{cause} needs values, and there are none unless measure=True"
            raise ValueError(
                f"{where} failed in {self.pass_} on shape {shapes}: {cause}"
            ) from error
