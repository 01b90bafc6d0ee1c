"""A pass is a function from a graph to a new graph that gives the same results.

rewriting.py        `rule`, which makes a pass from a function of one node
constants.py        computes once what does not depend on the inputs
fusion.py           moves norms, gates, sums and activations into convolutions
concatenation.py    has producers write into their slice of a concatenation
"""

from numbaconv.graph.nodes import Graph
from numbaconv.graph.passes import concatenation, constants, fusion
from numbaconv.graph.passes.rewriting import without_unused

PASSES = (
    without_unused,
    constants.fold_constants,
    fusion.name_activations,
    fusion.norm_into_epilogue,
    constants.fold_constants,
    constants.norm_into_weights,
    fusion.sum_into_epilogue,
    fusion.activation_into_producer,
    fusion.norm_into_prologue,
    fusion.gate_into_prologue,
    concatenation.flatten_nested,
    concatenation.place_parts,
)


def optimise(graph: Graph) -> Graph:
    for each in PASSES:
        graph = each(graph)
    return graph
