"""What an accelerated module does never depends on the calls before."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from numbaconv.torch import accelerate  # noqa: E402
from tests.torch.helpers import assert_close, ours_and_theirs, outcome  # noqa: E402
from tests.torch.programs import Tagged  # noqa: E402


def test_pools_of_two_ranks_on_one_shape():
    x = torch.randn(8, 16, 32, 32)
    for pool in nn.AvgPool2d(2), nn.AvgPool3d(2):
        ours, theirs = ours_and_theirs(pool)
        for _ in range(3):
            assert_close(ours(x), theirs(x))


@torch.no_grad()
def test_a_tensor_that_is_negated_by_a_flag(always_on_kernels):
    (ours, theirs), x = ours_and_theirs(nn.Conv2d(4, 6, 3)), torch.randn(2, 4, 9, 8)
    for given in [x] * 3 + [torch._neg_view(x)] * 3 + [x]:
        assert_close(ours(given), theirs(given))


def test_a_subclass_with_methods_of_its_own(always_on_kernels):
    ours, theirs = ours_and_theirs(nn.Sequential(nn.MaxPool3d(2), nn.Conv3d(2, 3, 1)))
    x = torch.randn(1, 2, 4, 4, 4).as_subclass(Tagged)
    for _ in range(3):
        assert type(ours(x)) is Tagged
        assert_close(outcome(ours, x), outcome(theirs, x))


def test_an_edit_to_a_module_that_was_left_to_pytorch():
    pool, x = accelerate(nn.MaxPool2d(3, 1)), torch.randn(1, 4, 8, 8)
    for _ in range(3):
        pool(x)
    pool.padding = 2  # which PyTorch refuses
    assert pool(x).shape == (1, 4, 10, 10)


def test_an_equal_setting_of_another_type_is_still_refused(always_on_kernels):
    pool, x = accelerate(nn.MaxPool2d(2)), torch.randn(1, 4, 8, 8)
    for _ in range(3):
        pool(x)
    pool.stride = 2.0
    with pytest.raises(TypeError, match="stride"):
        pool(x)


@pytest.mark.filterwarnings("ignore:TF32 acceleration")
def test_the_memory_order_follows_pytorchs_switches(always_on_kernels):
    ours, theirs = ours_and_theirs(nn.Conv3d(16, 16, 3))
    x = torch.randn(2, 16, 6, 6, 6).to(memory_format=torch.channels_last_3d)
    for uses_onednn in [True] * 3 + [False] * 3:
        with torch.backends.mkldnn.flags(uses_onednn):
            assert_close(ours(x), theirs(x), check_stride=True)
