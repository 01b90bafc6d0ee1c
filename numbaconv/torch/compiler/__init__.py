"""The backend of `torch.compile(model, backend="numbaconv")`.

PyTorch turns a model into a graph of ATen operators with no mutation: for training, one graph of
both passes. `rewrite` edits that graph, and Inductor compiles what is left.

    replacement.py   convolutions and pools become numbaconv's operators
    fusion.py        for inference, runs of them become segments, with their norms and activations
    segments.py      the operator that runs a segment, as one list of launches
    watch.py         notices when a segment's weights change
    layout.py        activations stay channels-last, wherever nobody can tell
    group_norm.py    a form of that operator which suits this order
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from functorch.compile import default_partition, nop
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._guards import detect_fake_mode
from torch._inductor import list_mode_options
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph, GraphModule

from numbaconv.torch import translation
from numbaconv.torch.compiler import fusion, layout, replacement
from numbaconv.torch.compiler.group_norm import with_group_norm
from numbaconv.torch.conversion import warn_if_threads_compete

Decompositions = dict[Any, Callable[..., Any]]
KEPT_WHOLE = {*translation.RULES, *fusion.FUSIBLE}  # until `rewrite` has seen them


def backend(
    module: GraphModule,
    inputs: Sequence[Tensor],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    warn_if_threads_compete()
    if not has_compiler():
        return _without_inductor(module, inputs)
    from torch._inductor.compile_fx import compile_fx  # it takes seconds

    table = with_group_norm(select_decomp_table())
    early = {operator: rule for operator, rule in table.items() if operator not in KEPT_WHOLE}
    settings = {"size_asserts": False} | list_mode_options(mode or "default") | (options or {})
    # Inductor's own freezing would not notice when a weight changes.
    settings |= {"joint_custom_pre_pass": Rewrite(), "freezing": False}
    return compile_fx(module, inputs, config_patches=settings, decompositions=early)


def has_compiler() -> bool:
    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


def rewrite(graph: Graph, decompositions: Decompositions) -> None:
    with detect_fake_mode([node.meta.get("val") for node in graph.nodes]) or nullcontext():
        replacement.use_kernels(graph)
        if not any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder")):
            fusion.make_segments(graph)
        replacement.decompose(graph, KEPT_WHOLE & decompositions.keys(), decompositions)
        layout.keep_channels_last(graph)
    graph.eliminate_dead_code()


class Rewrite(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        rewrite(graph, select_decomp_table())

    def uuid(self) -> bytes:
        """Part of the key of Inductor's caches."""
        sources = sorted(Path(__file__).parents[1].rglob("[!.]*.py"))
        return get_hash_for_files(tuple(map(str, sources)))


def _without_inductor(module: GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Any]:
    def rewritten(module: GraphModule) -> GraphModule:
        rewrite(module.graph, {})
        module.recompile()
        return module

    return aot_autograd(
        fw_compiler=nop,
        inference_compiler=lambda graph, given: nop(rewritten(graph), given),
        partition_fn=lambda joint, *rest, **named: default_partition(
            rewritten(joint), *rest, **named
        ),
    )(module, inputs)
