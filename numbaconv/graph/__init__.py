"""The inference graph. `freeze()`, `load_onnx` and PyTorch's backend only translate into it.

nodes.py      a graph, and how it prints
operators/    what each node computes, through `functional/` and so on any device
passes/       functions from a graph to a faster one
executor.py   runs the nodes in order
frozen.py     what users call: it records that run, once for each layout of the inputs
"""

from numbaconv.graph.executor import Executor
from numbaconv.graph.frozen import FrozenModel
from numbaconv.graph.nodes import Graph, Node
from numbaconv.graph.passes import optimise

__all__ = ["Executor", "FrozenModel", "Graph", "Node", "optimise"]
