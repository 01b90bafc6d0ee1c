"""`torch.compile(backend="numbaconv")`. Inductor compiles slowly, so many tests go without."""

import copy
import gc
import tracemalloc
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils._pytree import tree_map  # noqa: E402

from numbaconv.cpu.common.panels import WeightPacking  # noqa: E402
from numbaconv.graph import optimise  # noqa: E402
from numbaconv.torch import accelerate, compiler  # noqa: E402
from numbaconv.torch.compiler import freezing, segments  # noqa: E402
from tests.torch.helpers import (  # noqa: E402
    ARCHITECTURES,
    assert_alike,
    assert_close,
    miniature,
    network,
    outcome,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Each graph, once it has been rewritten."""
    torch.manual_seed(0)
    torch.compiler.reset()
    rewritten, rewrite = [], compiler.rewrite

    def noted(graph, decompositions):
        rewrite(graph, decompositions)
        rewritten.append([(str(node.target), node.args) for node in graph.nodes])

    monkeypatch.setattr(compiler, "rewrite", noted)
    return rewritten


@pytest.fixture
def uncached():
    """Or `rewrite` would be skipped."""
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def compiled(model, **options):
    return torch.compile(model, backend="numbaconv", fullgraph=True, **options)


def left_to_pytorch(graph):
    names = {name for name, _ in graph if name.startswith(("aten.", "prims."))}
    return {name for name in names if "conv" in name.replace("convert", "") or "pool" in name}


def steps_in(graph):
    texts = (args[0] for name, args in graph if name == "numbaconv.segment.default")
    return [optimise(segments.decode(text)).nodes for text in texts]


@torch.no_grad()
def assert_infers_as(ours, theirs, *inputs, **tolerances):
    for _ in range(3):  # the third call is the first that is replayed
        results = [tree_map(torch.squeeze, each(*inputs)) for each in (ours, theirs)]
        assert_close(*results, check_stride=True, **tolerances)


def check_both_passes(model, x, graphs, **options):
    ours = compiled(copy.deepcopy(model), **options)
    assert_alike(outcome(ours, x), outcome(model, x))
    assert_close(ours._orig_mod.state_dict(), model.state_dict())
    assert_infers_as(ours.eval(), model.eval(), x)
    training, inference = graphs
    assert not left_to_pytorch(training) | left_to_pytorch(inference)
    assert steps_in(inference)
    return ours


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(name, graphs, no_inductor):
    check_both_passes(*miniature(name), graphs)


class Mixed(nn.Module):
    """A little of everything that Inductor's decompositions meet."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.up, self.groups = nn.ConvTranspose2d(16, 8, 2, 2), nn.GroupNorm(2, 8)
        nn.init.normal_(self.groups.weight), nn.init.constant_(self.up.bias, 100)

    def forward(self, x):
        x = functional.max_pool2d(functional.relu6(self.norm(self.first(x))), 2)
        return functional.silu(self.groups(self.up(x)))[:, 1:]


def test_through_inductor(graphs, inductor, uncached):
    model, x = Mixed(), torch.randn(2, 3, 8, 12)
    ours = compiled(twin := copy.deepcopy(model))
    assert_close(outcome(ours, x), outcome(model, x), rtol=1e-2, atol=1e-2)
    for _ in range(2):
        assert_infers_as(ours.eval(), model.eval(), x, atol=1e-3)
        for each in twin, model:
            each.norm.running_mean.data.add_(1)
    assert not any(map(left_to_pytorch, graphs))
    ((*_, conv, pool, _),) = steps_in(graphs[1])
    assert (conv.options["activation"], pool.operator) == ("relu6", "max_pool")
    assert conv.inputs.keys() == {"x", "weight", "bias", "scale", "shift"}


class Block(nn.Module):
    def __init__(self, activation, conv):
        super().__init__()
        self.conv, self.norm, self.activation = conv, nn.BatchNorm2d(16), activation
        self.norm.running_var.uniform_(0.1, 2), self.norm.running_mean.normal_()

    def forward(self, x):
        return self.activation(x + self.norm(self.conv(x)))


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (nn.ReLU(inplace=True), "relu"),
        (nn.ReLU6(), "relu6"),
        (nn.SiLU(), "silu"),
        (nn.Hardswish(), "hardswish"),
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "tanh_gelu"),
        (nn.Hardtanh(0, 5), None),
    ],
)
def test_what_is_fused(activation, name, graphs, no_inductor):
    convs = [
        nn.Conv2d(16, 16, 3, padding=1),
        nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False),
        nn.ConvTranspose2d(16, 16, 1, groups=2),
    ]
    model = nn.Sequential(*(Block(activation, conv) for conv in convs)).eval()
    for shape in (2, 16, 12, 12), (1, 16, 1, 1):  # on one pixel, no kernel has an epilogue
        assert_infers_as(compiled(model, dynamic=False), model, 3 * torch.randn(shape))
    (nodes,) = steps_in(graphs[0])
    convs = [node for node in nodes if node.operator.startswith("conv")]
    assert [(each.options.get("activation"), "addend" in each.inputs) for each in convs] == [
        (name, True)
    ] * 3
    assert not any("batch_norm" in target for target, _ in graphs[0])


def test_gates_and_concatenations_stay_in_one_segment(graphs, no_inductor):
    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
            self.second, self.gate = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(16, 16, 1)
            self.last = nn.Conv2d(16, 4, 1)

        def forward(self, x):
            x = self.first(x)
            x = torch.cat([x, self.second(self.norm(torch.cat([x], 1)).relu())], 1)
            gate = functional.hardsigmoid(self.gate(x.mean((2, 3), keepdim=True)))
            return self.last(gate * x), x, x.clone()

    model = Dense().eval()
    assert_infers_as(compiled(model), model, torch.randn(2, 3, 9, 8))
    (nodes,) = steps_in(graphs[0])
    assert {"x_scale", "x_gate"} < {role for node in nodes for role in node.inputs}


def test_a_result_that_is_used_twice_is_not_fused_away(no_inductor):
    def branches(x, weight):
        y = functional.conv2d(x, weight, padding=1)
        z = functional.conv2d(y.relu(), weight, padding=1)
        return y, (z + z).relu(), functional.conv2d(z, 2 * weight) + x[..., :1, :1]

    assert_infers_as(compiled(branches), branches, torch.randn(2, 4, 6, 6), torch.randn(4, 4, 3, 3))


def train_once(model):
    model.train()(torch.randn(4, 16, 5, 5)).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.01, fused=True).step()
    model.eval()


def through_numpy(model):
    if not hasattr(model, "view"):
        model.view = model.conv.weight.detach().numpy()
    model.view[3, 2] += 1


def through_dlpack(model):
    model.early_view[3, 2] += 1


def resized(model):
    """As FSDP frees a weight, and gathers it again."""
    storage, values = model.conv.weight.untyped_storage(), 2 * model.conv.weight.data
    size = storage.nbytes()
    storage.resize_(0), storage.resize_(size)
    model.conv.weight.data.copy_(values)


CHANGES = {
    "an optimizer": train_once,
    "statistics alone": lambda model: (model.train()(torch.randn(4, 16, 5, 5)), model.eval()),
    "one value of .data": lambda model: model.conv.weight.data[3, 2, 1].add_(1),
    "new .data": lambda model: setattr(model.conv.weight, "data", 2 * model.conv.weight.data),
    "a new parameter": lambda model: setattr(model.conv, "bias", nn.Parameter(torch.randn(16))),
    "a state dict": lambda model: model.conv.load_state_dict(nn.Conv2d(16, 16, 3).state_dict()),
    "a NumPy view": through_numpy,
    "an earlier DLPack view": through_dlpack,
    "a resized storage": resized,
    "shared memory": lambda model: model.share_memory().conv.bias.data.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_are_read_on_every_call(change, no_inductor):
    model, x = Block(nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1)).eval(), torch.randn(2, 16, 6, 6)
    model.early_view = torch.from_dlpack(model.conv.weight.detach())
    ours = compiled(model)
    for _ in range(3):
        assert_infers_as(ours, model, x)
        CHANGES[change](model)


def test_a_weight_can_grow_after_a_call(no_inductor):
    x, weight = torch.randn(2, 4, 6, 6), torch.randn(4, 4, 3, 3)
    ours = compiled(lambda x, weight: functional.conv2d(x, weight), dynamic=False)
    assert_infers_as(ours, functional.conv2d, x, weight)
    assert_infers_as(ours, functional.conv2d, x, weight.resize_(8, 4, 3, 3).normal_())


def test_views_of_one_filter_are_not_confused(no_inductor):
    x, sobel = torch.randn(1, 1, 8, 8), torch.tensor([[[[1.0, 0, -1], [2, 0, -2], [1, 0, -1]]]])
    ours = compiled(lambda x, weight: functional.conv2d(x, weight), dynamic=False)
    for weight in sobel, sobel.mT, sobel:
        assert_infers_as(ours, functional.conv2d, x, weight)
    for weight in (half := sobel.half()), half.view(torch.bfloat16):
        assert_infers_as(ours, functional.conv2d, x.to(weight.dtype), weight, rtol=0.02, atol=0.02)


def test_many_filters_from_one_recording_leave_nothing_behind(no_inductor):
    x, recording = torch.randn(1, 8, 600), torch.randn(8, 8, 1000)
    ours = torch.no_grad()(compiled(lambda x, weight: functional.conv1d(x, weight), dynamic=False))
    for start in range(5):
        ours(x, recording[:, :, start : start + 512])
    tracemalloc.start()
    for start in range(5, 100):
        ours(x, recording[:, :, start : start + 512])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < recording.nbytes


def test_no_weight_is_marked_or_kept_alive(no_inductor):
    weight = torch.randn(4, 4, 3, 3)
    ours = compiled(lambda x, weight: functional.conv2d(x, weight))
    assert_infers_as(ours, functional.conv2d, torch.randn(2, 4, 5, 5), weight)
    assert not torch._C._is_cow_tensor(weight)
    assert not vars(weight.untyped_storage())
    storage = weakref.ref(weight.untyped_storage())
    del weight
    gc.collect()
    assert storage() is None


WEIGHT_VIEWS = {
    "permute": lambda weight: weight.permute(3, 2, 0, 1),
    "mT": lambda weight: weight.mT,
    "transpose": lambda weight: weight.transpose(0, 1),
}


@pytest.mark.parametrize("is_leaf", [False, True], ids=["view", "leaf"])
def test_the_gradient_of_a_permuted_weight(is_leaf, inductor):
    def convolve(x, weights):
        views = weights if is_leaf else map(lambda f, w: f(w), WEIGHT_VIEWS.values(), weights)
        return sum(functional.conv2d(x, weight) for weight in views)

    x, stored = torch.randn(2, 3, 6, 6), torch.randn(3, 3, 3, 3)
    views = WEIGHT_VIEWS.values()
    weights = [(view(stored) if is_leaf else stored).clone().requires_grad_() for view in views]
    sides = compiled(convolve), convolve
    assert_close(*(torch.autograd.grad(run(x, weights).sin().sum(), weights) for run in sides))


@pytest.mark.parametrize("is_frozen", [False, True], ids=["default", "frozen"])
def test_sizes_that_change(is_frozen, inductor):
    model = nn.Conv2d(16, 16, 3)
    ours = compiled(model, options={"freezing": is_frozen})
    for size in (12, 12), (21, 18), (9, 30):
        assert_infers_as(ours, model, torch.randn(2, 16, *size))


def test_views_of_results_whose_sizes_change(inductor):
    conv = nn.Conv2d(4, 4, 3)

    def transposed(x):
        return conv(conv(x).sin()).mT

    ours = compiled(transposed, dynamic=True)
    for size in (12, 13), (21, 18):
        x = torch.randn(4, *size, requires_grad=True)
        results = ours(x), transposed(x)
        assert_close(*results, check_stride=True)
        assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in results))


def test_a_filter_whose_size_changes(inductor):
    ours = compiled(lambda x, weight: functional.conv2d(x, weight))
    for shape in (4, 3, 3, 3), (4, 3, 5, 5), (6, 3, 2, 4):
        assert_infers_as(ours, functional.conv2d, torch.randn(2, 3, 9, 9), torch.randn(shape))


@pytest.mark.parametrize("is_frozen", [False, True], ids=["default", "frozen"])
def test_a_badly_scaled_norm_under_float16_autocast(is_frozen, inductor):
    """Folded into the weights, the first norm would underflow, and the second overflow."""
    for gamma, variance, weight_size, x_size in (1e-3, 1e3, 1, 100), (30, 1e-8, 10, 1e-3):
        conv, norm = nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16, eps=1e-12)
        norm.weight.data.fill_(gamma), norm.running_var.fill_(variance)
        conv.weight.data.mul_(weight_size)
        model, x = nn.Sequential(conv, norm).eval(), x_size * torch.randn(2, 16, 8, 8)
        with torch.no_grad():
            right = model(x)
            with torch.autocast("cpu", torch.float16):
                y = compiled(model, options={"freezing": is_frozen})(x)
        assert (y - right).norm() < 2e-3 * right.norm()


@pytest.mark.parametrize("switch", ["option", "global"])
def test_freezing_folds_and_packs_once_for_each_model(switch, inductor, monkeypatch):
    packings, pack = [], WeightPacking.pack
    monkeypatch.setattr(WeightPacking, "pack", lambda *given: packings.append(1) or pack(*given))
    options = {"freezing": True} if switch == "option" else None
    models = [Block(nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1)).eval() for _ in range(2)]
    with torch._inductor.config.patch(freezing=switch == "global"):
        for model in models:
            ours, x = compiled(model, options=options), torch.randn(2, 16, 6, 6)
            assert_infers_as(ours, model, x)
            before = copy.deepcopy(model)
            model.conv.weight.data.zero_()
            assert_infers_as(ours, before, x)
    assert len(packings) == 2
    assert [len(each.executor.graph.constants) for each in freezing._by_number.values()][-2:] == [
        2,
        2,
    ]


def test_freezing_leaves_a_filter_that_is_an_argument(inductor):
    conv = nn.Conv2d(4, 4, 3)

    def both(x, weight):
        return functional.conv2d(conv(x), weight)

    ours = compiled(both, options={"freezing": True})
    for _ in range(2):
        assert_infers_as(ours, both, torch.randn(2, 4, 8, 8), torch.randn(4, 4, 3, 3))


def test_a_result_may_be_the_next_filter(no_inductor):
    def correlate(x, weight):
        y = functional.conv2d(x, weight)
        return functional.conv2d(y, functional.avg_pool2d(y, 3))

    assert_infers_as(compiled(correlate), correlate, torch.rand(2, 4, 8, 8), torch.rand(4, 4, 3, 3))


def test_two_graphs_and_two_models_keep_their_own_weights(no_inductor):
    one, other = (Block(nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1)).eval() for _ in range(2))
    run = compiled(lambda model, x: model(x) if len(x) > 1 else model.conv(x), dynamic=False)
    for _ in range(2):
        for model in one, other:
            for batch in 1, 2:
                assert_infers_as(
                    run, lambda m, x: run.__wrapped__(m, x), model, torch.randn(batch, 16, 5, 5)
                )
        one.conv.weight.data.mul_(2)


def test_any_size_with_one_graph(graphs, no_inductor):
    model = network()
    ours = check_both_passes(model, torch.randn(2, 4, 9, 8), graphs, dynamic=True)
    assert_infers_as(ours, model, torch.randn(3, 4, 15, 12))
    assert len(graphs) == 2


@pytest.mark.parametrize(("batch", "side"), [(1, 1), (3, 2), (11, 1)])
def test_a_classifier_is_one_segment_with_its_head(batch, side, graphs, no_inductor):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 1), nn.AdaptiveAvgPool2d(side), nn.Flatten(), nn.Dropout()),
        *(nn.Linear(8 * side**2, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Linear(9, 5)),
    ).eval()
    assert_infers_as(compiled(model), model, torch.randn(batch, 3, 6, 6))
    (nodes,) = steps_in(graphs[0])
    assert [node.operator for node in nodes].count("linear") == 2


def test_features_that_leave_a_head_stay_a_view(no_inductor):
    conv, linear = nn.Conv2d(3, 8, 6), nn.Linear(8, 5)

    def with_features(x):
        features = conv(x).flatten(1)
        return linear(features), features, features.view(-1, 8, 1, 1)

    x = torch.randn(2, 3, 6, 6)
    assert_infers_as(ours := compiled(with_features), with_features, x)
    with torch.no_grad():
        _, features, images = ours(x)
    assert features.data_ptr() == images.data_ptr()


def test_accelerated_and_exported_models(graphs, no_inductor):
    model, x = network().eval(), torch.randn(2, 4, 9, 8)
    for ours in accelerate(copy.deepcopy(model)), torch.export.export(model, (x,)).module():
        assert_infers_as(compiled(ours), model, x)
    assert [len(steps_in(graph)) for graph in graphs] == [1, 1]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_pool(rank, graphs, no_inductor):
    def pools(x):
        names = "max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"
        y = [getattr(functional, f"{name}{rank}d")(x, 2) for name in names]
        values, indices = getattr(functional, f"max_pool{rank}d")(x, 3, 2, 1, return_indices=True)
        return torch.cat([each.flatten() for each in (*y, values, indices)])

    x = torch.randn(2, 4, *[5] * rank, requires_grad=True)
    results = compiled(pools)(x), pools(x)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))
    assert not left_to_pytorch(graphs[0])


def test_code_that_depends_on_strides(no_inductor):
    def strided(x, weight):
        y = functional.conv2d(x, weight)
        y.view(2, -1)[:, ::3].mul_(2)
        return y.as_strided((3, 3), (5, 1)) * 1, y[:, 1:], y.transpose(1, 2), y.view(torch.int32)

    x, weight = torch.randint(9, (2, 4, 6, 6)).float(), torch.ones(4, 4, 3, 3)
    assert_infers_as(compiled(strided), strided, x, weight)


def test_a_kernel_that_assumes_its_inputs_order(no_inductor):
    """Group norm's backward pass does, and ReLU6's gives other strides than were traced."""
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(1, 4), nn.ReLU6(), nn.Conv2d(4, 4, 3))
    x = torch.randn(3, 4, 12, 8)
    assert_alike(outcome(compiled(model), x), outcome(model, x))


def test_autocast_and_other_types(no_inductor):
    model, x = Block(nn.GELU(), nn.Conv2d(16, 16, 3, padding=1)).eval(), torch.randn(2, 16, 6, 6)
    ours = compiled(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert_infers_as(ours, model, x, rtol=5e-2, atol=5e-2)
    assert_infers_as(ours, model, x)
    assert_infers_as(ours.double(), model, x.double(), rtol=1e-12, atol=1e-12)
    integers = torch.randint(9, (2, 1, 4, 4))
    assert_infers_as(compiled(functional.conv2d), functional.conv2d, integers, integers)
