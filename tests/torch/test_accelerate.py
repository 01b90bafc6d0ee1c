"""Accelerated modules beside PyTorch's own, and what people do with a model afterwards."""

import copy
import gc
import io
import weakref
from functools import partial

import pytest

import numbaconv as nc
from tests.helpers import STORED, needs

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations, parametrize  # noqa: E402
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from numbaconv.torch import accelerate  # noqa: E402
from tests.torch.helpers import (  # noqa: E402
    ARCHITECTURES,
    Operators,
    assert_alike,
    assert_close,
    miniature,
    needs_torchscript,
    network,
    ours_and_theirs,
    outcome,
    outcome_on_kernels,
)

SHAPES = {"1d": (2, 4, 11), "2d": (2, 4, 9, 8), "3d": (2, 4, 5, 6, 7)}
MODULES = [
    partial(nn.Conv1d, 4, 6, 3, stride=2, padding=2, dilation=2),
    partial(nn.Conv1d, 4, 6, 4, padding="same", padding_mode="reflect"),
    partial(nn.Conv2d, 4, 6, 1, padding="valid", bias=False),
    partial(nn.Conv2d, 4, 6, (2, 4), padding="same", dilation=(1, 3)),
    partial(nn.Conv2d, 4, 6, (2, 5), padding="same", padding_mode="circular"),
    partial(nn.Conv2d, 4, 6, 3, (2, 1), (1, 2), groups=2, padding_mode="replicate"),
    partial(nn.Conv3d, 4, 6, (1, 2, 3), (2, 1, 2), (0, 1, 2), padding_mode="reflect"),
    partial(nn.ConvTranspose1d, 4, 6, 3, 2, 1, 1),
    partial(nn.ConvTranspose2d, 4, 6, 3, (2, 3), (1, 0), (0, 2), groups=2, dilation=(2, 1)),
    partial(nn.ConvTranspose3d, 4, 6, 2, 2, bias=False),
    partial(nn.MaxPool1d, 3, 2, 1, 2),
    partial(nn.MaxPool2d, (3, 2), 2, (1, 0), return_indices=True, ceil_mode=True),
    partial(nn.MaxPool3d, 2, ceil_mode=True),
    partial(nn.AvgPool1d, 3, 2, 1, count_include_pad=False),
    partial(nn.AvgPool2d, 3, 2, 1, ceil_mode=True),
    partial(nn.AvgPool3d, 2, divisor_override=3),
    partial(nn.AdaptiveMaxPool1d, 4, return_indices=True),
    partial(nn.AdaptiveMaxPool2d, (None, 3)),
    partial(nn.AdaptiveMaxPool3d, (2, 3, 4), return_indices=True),
    partial(nn.AdaptiveAvgPool1d, 13),
    partial(nn.AdaptiveAvgPool2d, 1),
    partial(nn.AdaptiveAvgPool3d, (2, None, 3)),
]
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels-last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "strided": lambda x: x.repeat_interleave(2, -1)[..., 1::2],
    "unbatched": lambda x: x[0],
    "empty": lambda x: x[:0],
}


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


class Pointwise(nn.Conv2d):
    def __init__(self, channels):
        super().__init__(channels, channels, 1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


pytestmark = pytest.mark.usefixtures("always_on_kernels")


@pytest.fixture
def x():
    return torch.randn(SHAPES["2d"])


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("build", MODULES, ids=lambda build: build.func.__name__)
def test_module_matches_pytorch(build, layout):
    ours, theirs = ours_and_theirs(build())
    x = LAYOUTS[layout](torch.randn(SHAPES[build.func.__name__[-2:]]))
    is_left = layout == "channels-last" and build.func.__name__.endswith("Pool1d")
    results, expected = (outcome if is_left else outcome_on_kernels)(ours, x), outcome(theirs, x)
    assert_close(results, expected)
    assert results[0].stride() == expected[0].stride()


@pytest.mark.parametrize("channels", [1, 4])
def test_channels_last_weights_give_channels_last_results(channels):
    ours, theirs = ours_and_theirs(nn.Conv2d(channels, 6, 3).to(memory_format=torch.channels_last))
    x = torch.randn(2, channels, 9, 8)
    results, expected = outcome_on_kernels(ours, x), outcome(theirs, x)
    assert_close(results, expected)
    assert results[0].stride() == expected[0].stride()
    assert results[2].stride() == ours.weight.stride()


def test_the_model_keeps_its_identity(x):
    model, calls = network(), []
    model[0].register_forward_hook(lambda module, inputs, y: calls.append("forward"))
    model[2].register_full_backward_pre_hook(lambda module, dy: calls.append("backward"))
    model[3].inplace = False  # PyTorch forbids that after a backward hook
    before = [*model.modules(), *model.parameters()], [*model.state_dict()]
    assert accelerate(accelerate(model)) is model
    assert ([*model.modules(), *model.parameters()], [*model.state_dict()]) == before
    assert [type(each) for each in model] == [type(each) for each in network()]
    assert "(0): numbaconv.Conv2d(4, 6," in repr(model)
    outcome_on_kernels(model, x)
    assert calls == ["forward", "backward"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(name):
    model, x = miniature(name)
    assert_alike(*(outcome(each, x) for each in ours_and_theirs(model)))


def test_training_follows_pytorch(x):
    models = ours_and_theirs(network())
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("layer", [0, 2, 5])
def test_expanded_gradients_and_frozen_weights(x, layer):
    models = ours_and_theirs(network()[: layer + 1])
    for model in models:
        model[0].weight.requires_grad_(False)
        model(x).sum().backward()
    assert_close(*([each.grad for each in model.parameters()] for model in models))


def test_the_input_of_an_average_may_be_overwritten(x):
    def gated(pool):
        y = x.requires_grad_() * 1
        y += pool(y)
        return torch.autograd.grad(y.square().sum(), x)

    assert_close(*map(gated, ours_and_theirs(nn.AdaptiveAvgPool2d(1))))


def test_output_size_and_later_edits(x):
    ours, theirs = ours_and_theirs(nn.ConvTranspose2d(4, 6, 3, 2))
    assert_close(ours(x, output_size=(20, 17)), theirs(x, output_size=(20, 17)))
    with pytest.raises(ValueError, match="requested an output size"):
        ours(x, output_size=(21, 17))
    models = ours_and_theirs(nn.Conv2d(4, 6, 3, 2))
    for model in models:
        model.stride, model.dilation, model.padding = 1, (2, 2), (2, 2)
    assert_close(*(model(x) for model in models))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_are_accelerated_and_separate(x, duplicate):
    ours, theirs = ours_and_theirs(nn.Sequential(Pointwise(4), network()))
    again = duplicate(ours)
    nn.init.zeros_(ours[0].weight)
    assert isinstance(again[0], Pointwise)
    assert_close(outcome_on_kernels(again, x), outcome(theirs, x))


@pytest.mark.parametrize("first", [True, False])
def test_parametrizations(x, first):
    theirs = nn.Conv2d(4, 6, 3)
    ours = copy.deepcopy(theirs) if first else accelerate(copy.deepcopy(theirs))
    parametrizations.weight_norm(theirs)
    sibling = copy.deepcopy(parametrizations.weight_norm(ours))  # it shares PyTorch's class
    assert_close(outcome_on_kernels(copy.deepcopy(accelerate(ours)), x), outcome(theirs, x))
    assert ("numbaconv" in repr(sibling)) is not first
    for model in ours, theirs:
        parametrize.remove_parametrizations(model, "weight")
    assert_close(outcome_on_kernels(ours, x), outcome(theirs, x))


def test_lazy_modules_stay_accelerated(x):
    ours = accelerate(nn.Sequential(nn.LazyConv2d(6, 3), nn.LazyConvTranspose2d(6, 2, 2)))
    ours(x)
    theirs = nn.Sequential(nn.Conv2d(4, 6, 3), nn.ConvTranspose2d(6, 6, 2, 2))
    theirs.load_state_dict(ours.state_dict())
    assert_close(outcome_on_kernels(saved_and_loaded(ours), x), outcome(theirs, x))


@pytest.mark.parametrize("file", ["accelerated_model.pt", "accelerated_model_4f78719.pt"])
def test_a_model_saved_by_an_earlier_release_opens(file):
    stored = torch.load(STORED / file, weights_only=False)
    model, inputs, outputs = stored["model"], stored["inputs"], stored["outputs"]
    assert set(model) == {build.func.__name__ for build in MODULES} | {"LazyConv2d"}
    stored["never_run"].load_state_dict(model["LazyConv2d"].state_dict())
    for name, module in [*model.items(), ("LazyConv2d", stored["never_run"])]:
        y, *_ = outcome_on_kernels(module, inputs[name[-2:]])
        assert_close(y, outputs[name])
        assert repr(module).startswith(f"numbaconv.{name.removeprefix('Lazy')}(")


def test_a_model_built_on_meta(x):
    with torch.device("meta"):
        ours = accelerate(network())
    assert ours(x.to("meta")).shape == (2, 3)
    ours.load_state_dict((theirs := network()).state_dict(), assign=True)
    assert_close(outcome_on_kernels(ours, x), outcome(theirs, x))


def test_a_later_dtype_and_inference_mode(x):
    ours, theirs = (model.double() for model in ours_and_theirs(network()))
    with torch.inference_mode(), Operators() as names:
        y = ours(x.double())
    assert "numbaconv::conv" in names
    assert_close(y, theirs(x.double()), rtol=1e-12, atol=1e-12)


def test_autocast(x):
    ours, theirs = ours_and_theirs(nn.Conv2d(4, 6, 3))
    with torch.autocast("cpu", torch.bfloat16):
        results, expected = outcome_on_kernels(ours, x), outcome(theirs, x)
        assert ours.double()(x.double()).dtype == torch.float64
        volume = x[None].bfloat16()
        assert_close(*(pool(volume) for pool in ours_and_theirs(nn.AvgPool3d(2))))
    assert results[0].dtype == torch.bfloat16
    assert_close(results, expected, rtol=2e-2, atol=2e-2)


def test_what_cannot_be_served_is_left_alone_and_listed():
    patched = nn.MaxPool2d(2)
    patched.forward = lambda x: x
    reasons = {
        "own": (Standardised(4, 4, 3), "it has its own forward"),
        "patched": (patched, "it has its own forward"),
        "complex": (nn.Conv1d(4, 4, 3, dtype=torch.cfloat), "the kernels cannot take torch.compl"),
        "crops": (nn.Conv1d(4, 4, 3, 1, -1, padding_mode="reflect"), "its padding is negative"),
        "nothing": (nn.AdaptiveAvgPool2d((0, 2)), "it has no channels or no outputs"),
        "lp": (nn.LPPool2d(2, 2), "there is no kernel for it"),
    }
    model = nn.ModuleDict({name: module for name, (module, _) in reasons.items()})
    classes = {name: type(module) for name, module in model.items()}
    model["fine"] = Pointwise(4)
    with pytest.warns(UserWarning, match="left these modules alone") as caught:
        accelerate(model)
    (warning,) = caught
    for name, (module, reason) in reasons.items():
        assert type(module) is classes[name]
        assert f"{name} ({classes[name].__name__}): {reason}" in str(warning.message)
    assert "fine" not in str(warning.message)
    assert "numbaconv.Pointwise" in repr(model)


def per_sample_gradients(layer, x):
    call_for_per_sample_grads(layer, batch_size=len(x))(x).square().sum().backward()
    return layer.weight.grad_sample


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # from inside `jvp`
@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: model[2](x.long()),
        lambda model, x: torch.func.vmap(torch.func.grad(lambda x: model(x[None]).sum()))(x),
        lambda model, x: torch.func.jvp(model, (x,), (x,)),
        lambda model, x: per_sample_gradients(model[0], x),
    ],
    ids=["integers", "per-sample gradients", "jvp", "expanded weights"],
)
def test_other_calls_go_to_pytorch_with_a_warning(x, use):
    ours, theirs = ours_and_theirs(network())
    with pytest.warns(UserWarning, match="numbaconv cannot take .* runs on PyTorch"):
        result = use(ours, x)
    assert_close(result, use(theirs, x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
def test_tracers(x):
    ours, theirs = ours_and_theirs(network())
    assert_close(outcome_on_kernels(torch.fx.symbolic_trace(ours), x), outcome(theirs, x))
    for strict in False, True:
        exported = torch.export.export(ours, (x,), strict=strict).module()
        assert_close(outcome_on_kernels(exported, x)[0], theirs(x))
    assert_close(torch.compile(ours[0], backend="eager", fullgraph=True)(x), theirs[0](x))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
def test_a_torchscript_trace_has_pytorchs_operators(x):
    assert "numbaconv::" not in str(torch.jit.trace(accelerate(network()), x).inlined_graph)


class Functional(nn.Module):
    def forward(self, x):
        return nn.functional.max_pool2d(x, 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: Functional(), r"nothing is accelerated.*backend="),
        (lambda x: torch.export.export(network(), (x,)).module(), r"graph of calls.*backend="),
        pytest.param(
            lambda x: torch.jit.script(network()),
            r"0 \(RecursiveScriptModule\): it is TorchScript",
            marks=needs_torchscript,
        ),
    ],
)
def test_a_model_with_nothing_to_accelerate_is_told_so(x, build, message):
    with pytest.warns(UserWarning, match=message):
        accelerate(build(x))


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("options", [(2, "same", "zeros"), (3, 1, "circular")])
def test_the_input_may_be_overwritten_where_pytorch_pads_a_copy(x, options):
    def gradients(conv):
        h = x.requires_grad_() * 1
        h += conv(h)
        return torch.autograd.grad(h.square().sum(), [x, conv.weight])

    size, padding, mode = options
    ours, theirs = ours_and_theirs(nn.Conv2d(4, 4, size, padding=padding, padding_mode=mode))
    for _ in range(3):
        assert_close(gradients(ours), gradients(theirs))


def test_flop_counter_mode_counts_as_before(x):
    def count(model):
        with FlopCounterMode(display=False) as counter:
            model(x.requires_grad_() * 1).sum().backward()
        return counter.get_total_flops()

    grouped = nn.Conv2d(4, 4, 3, groups=2, padding=1, padding_mode="replicate")
    ours, theirs = ours_and_theirs(network())
    assert count(ours) == count(theirs) > 50_000
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        accelerate(grouped)(x)
    assert counter.get_total_flops() == 2 * x.numel() * 2 * 9


@pytest.mark.parametrize("duplicate", [copy.copy, lambda conv: conv._replicate_for_data_parallel()])
def test_a_shallow_copy_runs_with_its_own_weights(x, duplicate):
    ours, theirs = ours_and_theirs(nn.Conv2d(4, 6, 3, bias=False))
    twin = duplicate(ours)
    twin._parameters = {"weight": 2 * ours.weight, "bias": None}
    with Operators() as names:
        y = twin(x)
    assert names == {"numbaconv::conv"}
    assert_close([y, ours(x)], [2 * theirs(x), theirs(x)])


def test_a_deleted_model_is_freed_at_once(x):
    model = accelerate(network())
    for _ in range(3):
        model(x).sum().backward()
    weight = weakref.ref(model[0].weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_storage_stays_resizable(x):
    conv = accelerate(nn.Conv2d(4, 6, 3))
    assert all(each.untyped_storage().resizable() for each in (conv(x), x, conv.weight))


@pytest.mark.parametrize("build", MODULES, ids=lambda build: build.func.__name__)
@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
def test_repeated_calls_follow_new_values(build):
    """The third call is the first that is replayed."""
    ours, theirs = ours_and_theirs(build())
    for layout in ["contiguous"] * 3 + ["strided"] * 3:
        x = LAYOUTS[layout](torch.randn(SHAPES[build.func.__name__[-2:]]))
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            own.data.copy_(other.data.normal_())
        assert_close(outcome(ours, x), outcome(theirs, x))
        with torch.no_grad():
            assert_close(ours(x), theirs(x))


def test_a_replayed_call_takes_unusual_values_and_gradients():
    ours, theirs = ours_and_theirs(nn.Conv2d(32, 32, 3, padding=1))
    x = torch.randint(0, 9, (2, 32, 16, 16)).float()
    for _ in range(3):
        outcome(ours, x)
    for conv in ours, theirs:
        conv.weight.data.mul_(50).round_()
        conv.bias.data.zero_()
    assert torch.equal(ours(x), theirs(x))
    ours(x).sgn().sum().backward()  # that gradient is zeros with no memory
    assert not ours.weight.grad.any()
    small = torch.randn(2, 32, 2, 2)
    jacobians = [
        torch.autograd.functional.jacobian(lambda x, f=conv: f(x)[0, 0], small, vectorize=True)
        for conv in (ours, theirs)
    ]
    assert_close(*jacobians)


def test_bad_input(x):
    conv = accelerate(nn.Conv2d(4, 6, 3))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got Sequential"):
        accelerate(nc.models.lenet5())
    with pytest.raises(ValueError, match="Conv2d takes 4 axes, or 3 with no batch"):
        conv(x[None])
    with pytest.raises(ValueError, match="needs x to have 4 channels, got 3"):
        conv(x[:, :3])
    with pytest.raises(ValueError, match="weight spans 3 pixels"):
        conv(x[..., :1])
    with pytest.raises(TypeError, match=r"one dtype.*float64, torch\.float32"):
        conv(x.double())


@needs("cuda")
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch was built without CUDA")
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_on_a_gpu_and_a_stream_of_pytorch(x, order):
    ours, theirs = ours_and_theirs(network().to(memory_format=order))
    gpu = torch.device("cuda", torch.cuda.device_count() - 1)  # not the current one, if possible
    ours.to(gpu)
    outcome(ours, x.to(gpu))  # compiles
    late, ready = torch.zeros_like(x, device=gpu), x.to(gpu)
    torch.cuda.synchronize(gpu)
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        torch.cuda._sleep(10**9)  # a kernel on any other stream would read the zeros
        results = [each.cpu() for each in outcome(ours, late.copy_(ready))]
    assert_close(results, outcome(theirs, x))
    with torch.autocast("cuda", torch.bfloat16):
        assert_close(ours(ready).float().cpu(), theirs(x), rtol=5e-2, atol=5e-2)
