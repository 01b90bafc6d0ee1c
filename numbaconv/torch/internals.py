"""Every use of PyTorch's private names, each with its reason.

`tests/torch/test_internals.py` has a test for each, and finds any use elsewhere. Nothing here is
called on import. The compiler's modules take seconds to load, so they wait until they are needed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, _prims_common, nn
from torch._subclasses import fake_tensor, functional_tensor
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node
from torch.utils import _python_dispatch, _pytree

Decompositions = dict[Any, Callable[..., Any]]
ConvBackend: TypeAlias = Any  # a member of an enumeration, such as `Mkldnn`

# PyTorch's manual describes these, but they have no public names.
DispatchMode = _python_dispatch.TorchDispatchMode
FakeTensorMode = fake_tensor.FakeTensorMode
BatchNorm = nn.modules.batchnorm._BatchNorm
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
# What the compiler traces with, and what a fake tensor raises if its values are needed.
TRACING_TENSORS = fake_tensor.FakeTensor, functional_tensor.FunctionalTensor
NEEDS_VALUES = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException


# A call goes round the dispatcher only if nobody could tell.


has_storage = torch._C._has_storage  # the public way to find out is to catch an exception


def is_watched() -> bool:
    """Whether a mode, such as `FlopCounterMode`, a transform or a tracer must see each operator."""
    has_mode = torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled()
    return bool(has_mode) or in_torch_func() or in_forward_mode() or in_jit_trace()


def in_torch_func() -> bool:
    """Its transforms, such as `vmap`, have no rules for custom operators."""
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    """PyTorch would take a custom operator's tangents for zero."""
    return forward_ad._current_level >= 0


def in_jit_trace() -> bool:
    """Unlike `torch.jit.is_tracing`, this runs no Python, and it is asked on every call."""
    return torch._C._get_tracing_state() is not None


def without_modes() -> AbstractContextManager:
    """For work on real tensors that no mode should see or make fake."""
    return _python_dispatch._disable_current_modes()


def without_function_modes() -> AbstractContextManager:
    return torch._C.DisableTorchFunction()


def extension_module() -> Path:
    """It is linked to PyTorch's OpenMP runtime, wherever that has been installed."""
    return Path(torch._C.__file__)


# Results must have the memory order that PyTorch would give them.


def is_channels_last(tensor: Tensor) -> bool:
    """As PyTorch's operators judge it. `is_contiguous` says otherwise for slices."""
    return _prims_common.suggest_memory_format(tensor) != torch.contiguous_format


def axes_by_stride(tensor: Tensor) -> Sequence[int]:
    """From the outermost to the innermost. Unlike `dim_order`, it takes symbolic sizes."""
    return _prims_common.compute_elementwise_output_logical_to_physical_perm(tensor)[0]


def conv_backend(*arguments: Any) -> ConvBackend:
    """The library that PyTorch would call for these arguments of `aten.convolution`."""
    return torch._C._select_conv_backend(*arguments)


def convolves_channels_last(backend: ConvBackend, x: Tensor, weight: Tensor) -> bool:
    order = torch._C._conv_determine_backend_memory_format(x, weight, backend)
    return order != torch.contiguous_format


def conv_switches() -> tuple[bool, ...]:
    """What else `conv_backend` depends on. NNPACK's has no public reader."""
    return (
        torch._C._get_mkldnn_enabled(),
        torch._C._get_nnpack_enabled(),
        torch._C._get_cudnn_enabled(),
    )


# An accelerated module must do just what its class's own methods would.

CONV_FORWARD = "_conv_forward"  # subclasses override it in place of `forward`
GET_NAME, REPLICATE = "_get_name", "_replicate_for_data_parallel"  # for `repr` and `DataParallel`


def padding_for_modes(conv: nn.Module) -> list[int]:
    """Unless it pads with zeros, a module reads this and not `padding`. The last axis is first."""
    return conv._reversed_padding_repeated_twice


def output_padding(conv: nn.Module, x: Tensor, output_size: Any, *window: Any) -> list[int]:
    """For a transposed convolution, with PyTorch's messages."""
    stride, padding, dilation = window
    rank = len(conv.kernel_size)
    return conv._output_padding(x, output_size, stride, padding, conv.kernel_size, rank, dilation)


# The backend is made of the compiler's parts, none of which is public.


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


def inductor_settings(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """What the user has asked of Inductor, with the global switch for freezing."""
    from torch._inductor import config, list_mode_options

    return {"freezing": config.freezing} | list_mode_options(mode or "default") | (options or {})


def inductor_decompositions() -> Decompositions:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def compile_with_inductor(
    module: GraphModule, inputs: Sequence, settings: dict[str, Any], decompositions: Decompositions
) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    each_graph = _comparing_strides_plainly()(compile_fx_inner)  # the backward pass comes later
    return compile_fx(module, inputs, each_graph, settings, decompositions)


@contextmanager
def _comparing_strides_plainly() -> Iterator[None]:
    """PyTorch 2.13 fails on the remainder of two strides such as `w - 2` and `(h - 2) * (w - 2)`,
    which any view of a convolution's result may have. While it compiles for us, it takes none.
    """
    from torch._inductor.ir import Layout
    from torch._inductor.virtualized import V
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    original = vars(Layout).get("_stride_expr_ge_or_false")
    if original is None or torch.__version__ >= "2.16":
        yield
        return

    def is_at_least(left: Any, right: Any) -> bool:
        if free_unbacked_symbols([left, right]):  # only these, which have no example, need it
            return original(left, right)
        return V.graph.sizevars.guard_or_false(left >= right)

    Layout._stride_expr_ge_or_false = staticmethod(is_at_least)
    try:
        yield
    finally:
        Layout._stride_expr_ge_or_false = original


def cacheable_pass(edit: Callable[[Graph], None], version: bytes) -> Callable[[Graph], None]:
    """With a plain function as a pass, Inductor would cache nothing."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Pass(CustomGraphPass):
        def __call__(self, graph: Graph) -> None:
            edit(graph)

        def uuid(self) -> bytes:
            return version

    return Pass()


def compile_without_inductor(
    module: GraphModule, inputs: Sequence, edit: Callable[[Graph], None]
) -> Callable[..., Any]:
    """Trace to ATen's operators, `edit` that graph, and run it eagerly."""
    from functorch.compile import default_partition, nop
    from torch._dynamo.backends.common import aot_autograd

    def edited(traced: GraphModule) -> GraphModule:
        edit(traced.graph)
        traced.recompile()
        return traced

    return aot_autograd(
        fw_compiler=nop,
        inference_compiler=lambda traced, given: nop(edited(traced), given),
        partition_fn=lambda joint, *rest, **named: default_partition(edited(joint), *rest, **named),
    )(module, inputs)


def fake_mode_of(graph: Graph) -> AbstractContextManager:
    """In this mode, the fake values of new nodes are worked out."""
    from torch._guards import detect_fake_mode

    return detect_fake_mode([node.meta.get("val") for node in graph.nodes]) or nullcontext()


def is_weight(placeholder: Node) -> bool:
    """Whether Dynamo found this input in a module, or it is a `Parameter`."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def bind_weight(module: GraphModule, placeholder: Node, weight: Tensor) -> None:
    """Make an input an attribute, as Dynamo does under the global switch for freezing.

    Another model of the same class then gets a graph of its own.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard

    source = placeholder._dynamo_source
    install_guard(source.make_guard(GuardBuilder.ID_MATCH))
    module._param_name_to_source[placeholder.name] = source
    register = (
        module.register_parameter if isinstance(weight, nn.Parameter) else module.register_buffer
    )
    register(placeholder.name, weight)


# The profiler must see each operator, its cost, and the call that it belongs to.


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator)


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this is a view of."""
    return tensor._base


def uncompiled(model: nn.Module) -> nn.Module:
    """`torch.compile` would hide the operators."""
    return getattr(model, "_orig_mod", model)


def tables_of(script: torch.jit.ScriptModule) -> tuple[Any, Any]:
    """Its parameters and buffers, which it keeps out of the sight of `deepcopy`."""
    return script._parameters, script._buffers


def autograd_nodes_made() -> int:
    """Autograd numbers its nodes in order, which links a backward operator to its forward call."""
    return torch.autograd._get_sequence_nr()


class AutogradNode(NamedTuple):
    number: int
    kind: str


def running_autograd_node() -> AutogradNode | None:
    node = torch._C._current_autograd_node()
    return None if node is None else AutogradNode(node._sequence_nr(), type(node).__name__)


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


@contextmanager
def bytes_in_use() -> Iterator[list[int]]:
    """Afterwards, the list has a total for each time that the CPU's allocator was called.

    The public profiler would print a line for each use.
    """
    from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

    only_memory = False, True, False, False, False, _ExperimentalConfig()
    torch.autograd._enable_profiler_legacy(ProfilerConfig(ProfilerState.CPU, *only_memory))
    totals = [0]
    try:
        yield totals
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    totals += accumulate(event.cpu_memory_usage() for each in threads for event in each)
