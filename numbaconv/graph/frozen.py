"""What `freeze()` and `load_onnx` return."""

from typing import Any

from numbaconv.core.arrays import Array
from numbaconv.functional import repeats
from numbaconv.graph.executor import Executor
from numbaconv.graph.nodes import Graph


class FrozenModel:
    """A graph to call. On the CPU, it becomes one list of launches for each layout of inputs."""

    def __init__(self, graph: Graph) -> None:
        self._executor, self._histories = Executor(graph), repeats.new_histories()
        # A user's code may do anything, such as counting its calls.
        self._is_recordable = all(node.operator != "call" for node in graph.nodes)

    def __reduce__(self) -> tuple[type, tuple[Graph]]:
        """Recordings suit only this process. A copy makes its own."""
        return FrozenModel, (self._executor.graph,)

    def __str__(self) -> str:
        return str(self._executor.graph)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """One output comes as an array, and several as a tuple."""
        names = self._executor.graph.inputs
        if named or len(inputs) != len(names):
            inputs = _in_order(names, inputs, named)
        given = tuple(map(self._executor.formulas.read, names, inputs))
        if not self._is_recordable:
            return self._run(*given)
        return repeats.call(self._run, given, {}, repeats.by_recording, self._histories)

    def _run(self, *inputs: Array) -> Any:
        outputs = self._executor.run(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _in_order(names: list[str], inputs: tuple, named: dict[str, Any]) -> tuple:
    if len(inputs) > len(names) or named.keys() != set(names[len(inputs) :]):
        got = f"{len(inputs)} by position" + (f" and {[*named]} by name" if named else "")
        raise TypeError(f"the model's inputs are {names}, got {got}")
    return *inputs, *(named[name] for name in names[len(inputs) :])
