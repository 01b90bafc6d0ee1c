"""The backend of `torch.compile(model, backend="numbaconv")`.

PyTorch turns a model into a graph of ATen operators with no mutation: for training, one graph of
both passes. `rewrite` edits that graph, and Inductor compiles what is left.

    replacement.py   convolutions and pools become numbaconv's operators
    partition.py     for inference, runs of them become segments, with what lies between them
    rules.py         each operator of a segment as a node of `numbaconv.graph`
    segments.py      the operator that runs a segment, as one list of launches
    layout.py        activations stay channels-last, wherever nobody can tell
    group_norm.py    a form of that operator which suits this order
    freezing.py      if the user asks, segments fold and pack their weights once
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from numbaconv.core.cache import digest_of_sources
from numbaconv.torch import internals, translation
from numbaconv.torch.compiler import freezing, layout, partition, replacement, rules
from numbaconv.torch.compiler.group_norm import with_group_norm
from numbaconv.torch.internals import Decompositions
from numbaconv.torch.tensors import is_light_subclass, without_subclass

KEPT_WHOLE = {*translation.RULES, *rules.COMPOSITES}  # until `rewrite` has seen them
# For the key of Inductor's caches, which hold the segments' text.
SOURCES = b"".join(
    digest_of_sources(Path(__file__).parents[2] / each) for each in ("torch", "graph")
)


def backend(
    module: GraphModule,
    inputs: Sequence[Tensor],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    compiled = _compile(module, inputs, internals.inductor_settings(mode, options))
    if not any(map(is_light_subclass, inputs)):
        return compiled
    # Dynamo has traced what the subclass does, and PyTorch's check of custom operators refuses one.
    return lambda *given: compiled(*map(without_subclass, given))


def _compile(module: GraphModule, inputs: Sequence, settings: dict[str, Any]) -> Callable[..., Any]:
    # Inductor would ignore the flag by which a view is negated, as `z.conj().imag` is.
    has_negation = any(isinstance(x, Tensor) and x.is_neg() for x in inputs)
    if has_negation or not internals.has_cpp_compiler():
        edit = partial(rewrite, decompositions={})
        return internals.compile_without_inductor(module, inputs, edit)
    table = internals.inductor_decompositions()
    first_pass = internals.cacheable_pass(partial(rewrite, decompositions=table), SOURCES)
    settings = settings | {"joint_custom_pre_pass": first_pass}
    early = {op: rule for op, rule in with_group_norm(table).items() if op not in KEPT_WHOLE}
    compile_ = partial(internals.compile_with_inductor, decompositions=early)
    if settings["freezing"] and not torch.is_grad_enabled():
        return freezing.compile_frozen(module, inputs, compile_, settings)
    return compile_(module, inputs, settings)


def rewrite(graph: Graph, decompositions: Decompositions) -> None:
    """With no `decompositions`, the graph is to run eagerly."""
    with internals.fake_mode_of(graph):
        replacement.use_kernels(graph)
        if not any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder")):
            partition.make_segments(graph)
        replacement.decompose(graph, KEPT_WHOLE & decompositions.keys(), decompositions)
        followers = layout.keep_channels_last(graph)
        if not decompositions:
            layout.enforce_orders(followers)
    graph.eliminate_dead_code()
