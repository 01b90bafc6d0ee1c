"""Which calls an accelerated module leaves to PyTorch, and that nobody can tell from the result."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from numbaconv.torch import accelerate  # noqa: E402
from tests.torch.helpers import Operators, assert_close, ours_and_theirs  # noqa: E402


@pytest.mark.parametrize(
    ("layer", "shape", "is_ours"),
    [
        (nn.Conv2d(32, 32, 3), (1, 32, 24, 24), True),
        (nn.Conv2d(96, 96, 3, groups=96), (1, 96, 7, 7), True),
        (nn.MaxPool2d(2), (4, 32, 32, 32), True),
        (nn.Conv2d(48, 8, 1), (1, 48, 1, 1), False),
        (nn.Conv2d(128, 128, 3, padding=1), (1, 128, 1, 1), False),
        (nn.MaxPool2d(2), (1, 4, 8, 8), False),
        (nn.AdaptiveAvgPool2d(1), (4, 32, 32, 32), False),
        (nn.MaxPool2d(3, 1, 2), (1, 4, 8, 8), True),  # PyTorch refuses so much padding
    ],
)
def test_the_choice_follows_from_the_sizes(layer, shape, is_ours):
    x = torch.randn(shape)
    first, *later = (accelerate(layer)(x) for _ in range(4))
    with Operators() as names, torch.no_grad():
        later.append(layer(x))
    assert any(name.startswith("numbaconv::") for name in names) is is_ours
    assert all(torch.equal(first, each) for each in later)


def test_a_small_volume_can_be_viewed_as_in_pytorch():
    x = torch.randn(1, 32, 32, 32, 3).permute(0, 4, 1, 2, 3)
    assert_close(*(conv(x).view(1, -1) for conv in ours_and_theirs(nn.Conv3d(3, 8, 3))))


@st.composite
def calls(draw):
    rank, channels = draw(st.integers(1, 3)), draw(st.sampled_from([1, 4]))
    size, kind = draw(st.integers(1, 4)), draw(st.sampled_from(KINDS))
    layer = getattr(nn, f"{kind}{rank}d")
    if kind == "Conv":
        mode = draw(st.sampled_from(["zeros", "reflect", "circular"]))
        padding, groups = (
            draw(st.sampled_from([0, 1, "same"])),
            draw(st.sampled_from([1, channels])),
        )
        layer = layer(channels, 4, size, padding=padding, groups=groups, padding_mode=mode)
    else:
        layer = layer(channels, 4, size) if kind == "ConvTranspose" else layer(size)
    if rank > 1 and draw(st.booleans()):
        layer.to(memory_format=torch.channels_last if rank == 2 else torch.channels_last_3d)
    shape = [*draw(st.sampled_from([[], [1], [2]])), channels, *[5] * rank]
    x = torch.randn(shape)
    channels_last = x.movedim(-rank - 1, -1).contiguous().movedim(-1, -rank - 1)
    x = draw(st.sampled_from([x, channels_last, channels_last[..., 1:], x.transpose(-1, -rank)]))
    dtype = draw(st.sampled_from([torch.float32] * 3 + [torch.float64]))
    return layer.to(dtype), x.to(dtype)


KINDS = [*["Conv"] * 4, "ConvTranspose", "MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool"]


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
def test_results_have_pytorchs_memory_order(always_on_kernels):
    @settings(max_examples=300)
    @given(calls())
    def check(call):
        layer, x = call
        ours, theirs = (each(x) for each in ours_and_theirs(layer))
        assert_close(ours, theirs)
        assert_close(ours.squeeze(), theirs.squeeze(), check_stride=True)

    check()


@pytest.mark.parametrize("length", [1, 5])
def test_a_signal_can_get_the_order_of_an_image(length, always_on_kernels):
    conv = nn.Conv1d(16, 16, 2, padding=1)
    x = torch.randn(2, length, 16).mT
    for weight in conv.weight.data, conv.weight.data.mT.contiguous().mT:
        conv.weight.data = weight
        assert_close(*(each(x) for each in ours_and_theirs(conv)), check_stride=True)
