"""`nc.profile` of PyTorch's modules."""

import copy
import json
import random
from itertools import accumulate

import numpy as np
import pytest

import numbaconv as nc

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from numbaconv.torch import accelerate  # noqa: E402
from perf.common.mirror import mirror  # noqa: E402
from tests.torch.helpers import ARCHITECTURES, assert_close, miniature, needs_torchscript, network  # noqa: E402


def count(model, x):
    return nc.profile(model, x, measure=False).to_dict()


def column(report, *keys):
    return [tuple(layer[key] for key in keys) for layer in report["layers"]]


class Calls(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


@pytest.mark.parametrize("name", nc.models.CATALOGUE)
def test_a_twin_has_the_same_counts(name):
    entry = nc.models.CATALOGUE[name]
    model, shape = entry.build(), (2, entry.channels, entry.size, entry.size)
    ours, theirs = count(model, shape), count(mirror(model), shape)
    assert (ours["total"].keys(), ours["layers"][0].keys()) == (
        theirs["total"].keys(),
        theirs["layers"][0].keys(),
    )
    keys = "kind", "macs", "flops", "parameters", "receptive_field"
    working = [[row for row in column(each, *keys) if row[2]] for each in (ours, theirs)]
    assert sorted(working[0], key=str) == sorted(working[1], key=str)  # shortcuts may come first
    # PyTorch adds the gradient of a crop to the whole image.
    backward = pytest.approx(backward_flops(theirs), rel=1e-4 * (name == "unet"))
    assert backward_flops(ours) == backward


def backward_flops(figures):
    """Newer releases divide a global average's gradient before they spread it: less work."""
    left_out = "avg_pool" if torch.__version__ >= "2.14" else None
    return sum(row["backward_flops"] for row in figures["layers"] if row["kind"] != left_out)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_multiply_adds_are_those_of_pytorchs_counter(name):
    model, x = miniature(name)
    total = count(model, x)["total"]
    # It has no formula for the CPU's fused attention.
    with (
        nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        model(x)
    assert (2 * total["macs"], total["uncounted"]) == (counter.get_total_flops(), [])


def allocated_at_most(run):
    with torch.profiler.profile(profile_memory=True) as profiler:
        run()
    events = [
        each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    return max(accumulate(each.nbytes() for each in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_peaks_are_those_of_the_allocator(name):
    build, shape = ARCHITECTURES[name]
    model, x = build(), torch.randn(4, *shape)
    total = count(model, x)["total"]

    def train():
        y = model.train()(x.detach().requires_grad_())
        y.backward(torch.ones_like(y))

    before = sum(each.nbytes for each in (x, *model.parameters(), *model.buffers()))
    inference = before + allocated_at_most(torch.no_grad()(lambda: model.eval()(x)))
    assert total["inference_peak_bytes"] == pytest.approx(inference, rel=0.1)
    assert total["training_peak_bytes"] == pytest.approx(before + allocated_at_most(train), rel=0.1)


def test_grouped_transposed_and_shared_layers():
    grouped, up = (
        nn.Conv1d(4, 4, 3, padding=1, groups=2),
        nn.ConvTranspose1d(4, 6, 2, 2, bias=False),
    )
    report = count(nn.Sequential(grouped, grouped, up), (1, 4, 10))
    assert column(report, "name", "kind", "macs", "flops", "backward_flops", "parameters") == [
        ("0", "conv", 240, 520, 1000 + 28, 28),  # it also adds the two uses' gradients
        ("1", "conv", 240, 520, 1000, 28),
        ("2", "conv_transpose", 480, 960, 1920, 48),
    ]
    assert (report["total"]["parameters"], report["total"]["saved_bytes"]) == (76, 3 * 160)


def test_functional_calls_go_to_the_module_that_made_them():
    def attend(x, mask, project):
        q = project(x)
        weights = (q @ q.mT).masked_fill(mask, -1e9).softmax(-1)
        return {
            "sum": torch.einsum("bij,bjk->bik", weights, x),
            "spectrum": torch.fft.rfft(x).abs(),
        }

    model = Calls(lambda x, mask, inner: inner(x, mask), Calls(attend, nn.Linear(8, 4)))
    report = nc.profile(model, (np.zeros((2, 5, 8)), torch.eye(5, dtype=bool)), measure=False)
    assert [row for row in column(report.to_dict(), "name", "kind", "macs") if row[2]] == [
        ("layers.0.layers.0", "linear", 320),
        ("layers.0", "matmul", 200),
        ("layers.0", "matmul", 400),
    ]
    assert "aten::_fft_r2c" in report.to_dict()["total"]["uncounted"]
    assert "Not counted, for lack of a rule" in str(report)


def test_a_recurrent_layer():
    for layer, gates in (nn.LSTM, 4), (nn.GRU, 3):
        total = count(layer(6, 5, batch_first=True), (2, 7, 6))["total"]
        assert (total["macs"], total["uncounted"]) == (2 * 7 * gates * 5 * (6 + 5), [])


def test_frozen_and_checkpointed_layers():
    def backward_flops(model):
        return [row[0] for row in column(count(model, (1, 4)), "backward_flops")]

    first, second = (nn.Linear(4, 4, bias=False) for _ in range(2))
    twice = nn.Sequential(first, second)
    again = Calls(lambda x, inner: checkpoint(inner, x, use_reentrant=False), twice)
    assert backward_flops(twice) == [64, 64]
    assert sum(backward_flops(again)) > 128
    first.requires_grad_(False)
    assert backward_flops(twice) == [0, 32]


def test_a_model_whose_input_can_have_no_gradient():
    def own_leaf(x, layer):
        x.requires_grad = False
        return layer(x)

    total = count(Calls(own_leaf, nn.Linear(4, 4, bias=False)), (1, 4))["total"]
    assert (total["flops"], total["backward_flops"]) == (32, 32)


def test_a_model_too_large_for_memory():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(10**6, 10**6), nn.BatchNorm1d(10**6), nn.GELU())
    total = count(model, (1, 10**6))["total"]
    assert total["macs"] == 10**12
    assert total["training_peak_bytes"] == pytest.approx(8e12, rel=1e-3)
    with pytest.raises(ValueError, match="pass measure=False"):
        nc.profile(model, (1, 10**6))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: b(functional.interpolate(a(x), scale_factor=2)),
        lambda x, a, b: b(functional.interpolate(a(x), scale_factor=3, mode="linear")),
        lambda x, a, b: b(functional.pad(a(x), (4, 0))[..., ::2]),
        lambda x, a, b: b(functional.layer_norm(a(x).mT, (3,)).mT.exp() + x),
        lambda x, a, b: b((a(x).mT @ torch.ones(3, 3, dtype=x.dtype)).mT),
        lambda x, a, b: functional.avg_pool1d(b(torch.cat([a(x), x], 1)[:, 2:5]), 3, 2),
    ],
)
def test_receptive_fields_match_real_gradients(function):
    torch.manual_seed(0)
    model = Calls(function, nn.Conv1d(3, 3, 3, padding=2, dilation=2), nn.Conv1d(3, 3, 4)).double()
    x = torch.randn(1, 3, 40, dtype=torch.float64)
    supports = torch.autograd.functional.jacobian(lambda x: model(x)[0, 0], x).abs().sum((1, 2))
    widest = max(np.ptp(each.nonzero().numpy()) + 1 for each in supports if each.any())
    assert count(model, x)["layers"][-1]["receptive_field"] == [widest]


def test_what_mixes_all_pixels_has_no_receptive_field():
    for last in nn.GroupNorm(1, 4), nn.Softmax(-1), nn.Linear(6, 6), nn.AdaptiveAvgPool2d(1):
        report = count(nn.Sequential(nn.Conv2d(4, 4, 3), last), (1, 4, 8, 8))
        assert column(report, "receptive_field") == [([3, 3],), (None,)]


@pytest.mark.parametrize("prepare", [lambda model: model, accelerate])
def test_a_measured_profile_changes_nothing(prepare, tmp_path, always_on_kernels):
    def noisy(x):
        return x + random.random() + np.random.rand()

    layers = nn.BatchNorm2d(4), nn.Dropout(), nn.ReLU(inplace=True), Calls(noisy), network()
    model, x = prepare(nn.Sequential(*layers)), torch.randn(2, 4, 9, 8)
    model(x).sum().backward()
    model[4].eval()

    def state():
        tensors = x, model.state_dict(), [each.grad for each in model.parameters()]
        generators = random.getstate()[1], np.random.get_state()[1], torch.get_rng_state()
        return copy.deepcopy([tensors, generators, [each.training for each in model.modules()]])

    before, text = state(), repr(model)
    report = nc.profile(model, x, check=True)
    assert_close(state(), before, rtol=0, atol=0)
    assert repr(model) == text
    figures, counted = report.to_dict(), count(model, x)
    keys = "name", "kind", "flops", "backward_flops", "saved_bytes", "receptive_field"
    assert column(figures, *keys) == column(counted, *keys)
    for layer in figures["layers"]:
        is_convolution = layer["kind"].startswith("conv")
        assert (layer["algorithm"] is not None) == (
            prepare is accelerate and layer["kind"][-4:] in ("conv", "pose", "pool")
        )
        assert 0 < layer["error"] < 1e-5 if is_convolution else layer["error"] is None
        for key in "pytorch_forward", "numbaconv_forward", "pytorch_backward", "numbaconv_backward":
            assert bool(layer[f"{key}_seconds"]) == is_convolution
    assert "The whole model gains" in str(report)
    report.plot(tmp_path / "plot.png")


@pytest.mark.filterwarnings("ignore:.*(torch.jit|LeafSpec).* is deprecated")
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda model: torch.jit.script(model), marks=needs_torchscript),
        pytest.param(
            lambda model: torch.jit.trace(model, torch.ones(2, 4, 9, 8)), marks=needs_torchscript
        ),
        lambda model: torch.export.export(model, (torch.ones(2, 4, 9, 8),)).module(),
        lambda model: torch.compile(model, backend="eager"),
        lambda model: nn.Sequential(nn.LazyConv2d(6, 3, padding=1), model[1:]),
    ],
    ids=["script", "trace", "export", "compile", "lazy"],
)
@pytest.mark.parametrize("measure", [False, True])
def test_other_forms_of_a_model(convert, measure):
    expected = count(network(), (2, 4, 9, 8))["total"]
    model = convert(network())
    total = nc.profile(model, (2, 4, 9, 8), measure).to_dict()["total"]
    for key in "macs", "flops", "backward_flops", "parameters":
        assert total[key] == expected[key]
    assert all(each.grad is None for each in model.parameters())


def test_errors_name_the_layer():
    with pytest.raises(ValueError, match=r"layer 0 \(Conv2d\) failed .* \(2, 3, 9, 8\)"):
        count(network(), (2, 3, 9, 8))
    branching = nn.Sequential(Calls(lambda x: x if x.sum() > 0 else -x))
    with pytest.raises(ValueError, match=r"layer 0 \(Calls\) .* unless measure=True"):
        count(branching, (2, 3))
    assert nc.profile(branching, (2, 3)).to_dict()["total"]["flops"] >= 7
    with pytest.raises(TypeError, match="x_or_shape must be a shape, a tensor"):
        count(network(), "image.png")
    assert "whole model" in str(nc.profile(nn.Identity(), (1, 2)))


@pytest.mark.parametrize("options", [["--shape", "2,4,9,8"], ["--batch", 2, "--size", 8]])
def test_the_command(options, command):
    status, text = command("profile", "tests.torch.helpers:network", "--json", "--check", *options)
    assert (status, json.loads(text)["layers"][-1]["output_shape"]) == (0, [2, 3])
