"""Each of PyTorch's private names does what `numbaconv/torch/internals.py` expects of it."""

import ast
import ctypes
import sys
from pathlib import Path

import pytest

import numbaconv as nc
from tests.helpers import run_python

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402

from numbaconv.torch import internals  # noqa: E402
from tests.torch.helpers import Operators, needs_torchscript  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
PACKAGE = Path(nc.__file__).parent
aten = torch.ops.aten


def private_names(path):
    """Those that a file imports or reads, but does not define. Operators do not count."""
    nodes = [*ast.walk(ast.parse(path.read_text()))]
    own = {"_replace", *(node.name for node in nodes if isinstance(node, ast.FunctionDef))}
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "aten"):
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [getattr(node, "module", ""), *(each.name for each in node.names)]
            names = ".".join(dotted).split(".")
        else:
            continue
        yield from (name for name in names if name[:1] == "_" != name[1:2] and name not in own)


def test_no_other_file_has_a_private_name():
    paths = [*PACKAGE.glob("torch/**/*.py"), *PACKAGE.glob("profiling/pytorch/*.py")]
    assert [path.name for path in paths if any(private_names(path))] == ["internals.py"]


def test_none_is_called_on_import():
    code = """
        import sys, torch
        def note(frame, event, _):
            is_function = event == "call" and frame.f_code.co_flags & 1
            if is_function and frame.f_globals["__name__"] == "numbaconv.torch.internals":
                print(frame.f_code.co_name)
        sys.setprofile(note)
        import numbaconv.torch.compiler, numbaconv.profiling.pytorch
        sys.setprofile(None)
        print("torch._inductor.compile_fx" in sys.modules)
    """
    assert run_python(code) == "False"


def watchers():
    questions = "is_watched", "in_torch_func", "in_forward_mode", "in_jit_trace"
    return [name for name in questions if getattr(internals, name)()]


def test_who_is_watching():
    seen = []

    def look(x):
        seen.append((watchers(), internals.has_storage(x)))
        return x + 1

    x = torch.ones(2, 2)
    look(x)
    for mode in Operators(), torch.device("cpu"), forward_ad.dual_level():
        with mode:
            look(x)
    torch.func.vmap(look)(x)
    assert seen == [
        ([], True),
        (["is_watched"], True),
        (["is_watched"], True),
        (["is_watched", "in_forward_mode"], True),
        (["is_watched", "in_torch_func"], False),
    ]


def test_modes_can_be_set_aside():
    with internals.FakeTensorMode():
        fake = torch.ones(2)
        assert isinstance(fake, internals.TRACING_TENSORS)
        with pytest.raises(internals.NEEDS_VALUES):
            fake.nonzero()
        with internals.without_modes():
            assert type(torch.ones(2)) is torch.Tensor
    with torch.device("meta"), internals.without_function_modes():
        assert torch.ones(2).is_cpu


@pytest.mark.skipif(sys.platform != "linux", reason="only there are PyTorch's threads used")
def test_the_extension_module_leads_to_pytorchs_own_openmp():
    openmp, before = ctypes.CDLL(str(internals.extension_module())), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert openmp.omp_get_max_threads() == 3
    finally:
        torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore:TF32 acceleration")
def test_memory_orders():
    x = torch.ones(2, 8, 5, 5).to(memory_format=torch.channels_last)
    assert internals.is_channels_last(x[..., 1:])
    assert not internals.is_channels_last(x.contiguous())
    assert [*internals.axes_by_stride(x)] == [0, 2, 3, 1]
    weight, switches = torch.ones(8, 8, 3, 3), internals.conv_switches()
    with torch.backends.mkldnn.flags(False):
        assert internals.conv_switches() != switches
        backend = internals.conv_backend(x, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    assert backend.name == "Slow2d"
    assert internals.convolves_channels_last(backend, x, weight)
    assert not internals.convolves_channels_last(backend, x.contiguous(), weight)


def test_modules():
    conv, x = nn.Conv2d(2, 2, 3, padding=(1, 2), padding_mode="reflect"), torch.ones(1, 2, 4, 4)
    assert [*internals.padding_for_modes(conv)] == [2, 2, 1, 1]
    assert torch.equal(getattr(conv, internals.CONV_FORWARD)(x, conv.weight, conv.bias), conv(x))
    assert getattr(conv, internals.GET_NAME)() == "Conv2d"
    assert getattr(conv, internals.REPLICATE)().padding == (1, 2)
    window = (2, 2), (0, 0), (1, 1)
    assert internals.output_padding(nn.ConvTranspose2d(2, 2, 3, 2), x, (10, 9), *window) == [1, 0]
    assert issubclass(nn.SyncBatchNorm, internals.BatchNorm)
    assert internals.uncompiled(torch.compile(conv)) is conv


@needs_torchscript
def test_torchscript():
    seen = []
    torch.jit.trace(lambda x: seen.append(watchers()) or x + 1, torch.ones(2), check_trace=False)
    assert seen == [["is_watched", "in_jit_trace"]]
    parameters, buffers = internals.tables_of(torch.jit.script(nn.BatchNorm1d(2)))
    assert ("weight" in parameters, "running_mean" in buffers) == (True, True)


def test_trees():
    doubled = internals.tree_map_only(int, lambda each: 2 * each, {"a": [1, "b"]})
    assert internals.tree_leaves(doubled) == [2, "b"]


def test_inductors_settings():
    assert internals.inductor_settings("max-autotune", {"freezing": True})["max_autotune"]
    with torch._inductor.config.patch(freezing=True):
        assert internals.inductor_settings(None, None)["freezing"]
    assert not internals.inductor_settings(None, None)["freezing"]


@pytest.mark.parametrize("uses_inductor", [False, True])
def test_a_pass_sees_the_traced_graph(uses_inductor, inductor):
    weights, fakes = [], []

    def edit(graph):
        with internals.fake_mode_of(graph):
            fakes.append(isinstance(torch.ones(1), internals.TRACING_TENSORS))

    def backend(module, inputs):
        weights.extend(map(internals.is_weight, module.graph.find_nodes(op="placeholder")))
        if not uses_inductor:
            return internals.compile_without_inductor(module, inputs, edit)
        settings = {
            "joint_custom_pre_pass": internals.cacheable_pass(edit, b"1"),
            "fx_graph_cache": False,
        }
        return internals.compile_with_inductor(
            module, inputs, settings, internals.inductor_decompositions()
        )

    torch.compiler.reset()
    layer, x = nn.Linear(2, 2, bias=False), torch.ones(3, 2)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(lambda x: layer(x), backend=backend)(x), layer(x))
    assert (sorted(weights), fakes) == ([False, True], [True])


def test_operators_and_views():
    x = torch.ones(4)
    assert (internals.base_of(x), internals.base_of(x[1:]) is x) == (None, True)
    assert internals.schema_of(aten.copy_.default).is_mutable
    assert torch.equal(internals.decomposition_of(aten.hardswish.default)(3 * x), 3 * x)


def test_autograds_nodes():
    seen, x = [], torch.ones(2, requires_grad=True)
    number, y = internals.autograd_nodes_made(), x.sin()
    y.grad_fn.register_hook(lambda *_: seen.append(internals.running_autograd_node()))
    y.sum().backward()
    assert (seen, internals.running_autograd_node()) == ([(number, "SinBackward0")], None)


def test_the_allocators_totals():
    assert not internals.is_profiling()
    with internals.bytes_in_use() as totals:
        assert internals.is_profiling()
        torch.empty(1000)
    assert (max(totals), totals[-1]) == (4000, 0)
