"""A repeated call skips its checks. That must never change what it returns or raises."""

import weakref

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.functional import call
from tests.helpers import assert_close


@pytest.fixture
def noise(random):
    return lambda *shape: random.standard_normal(shape, np.float32)


def test_a_repeat_uses_its_own_arrays_and_keeps_none(noise, monkeypatch):
    first = noise(2, 3, 7, 11)
    nc.conv2d(first, noise(4, 3, 3, 3), noise(4), padding=(1, 2))
    first = weakref.ref(first)
    assert first() is None
    monkeypatch.setattr(call, "_task_for", None)  # which a first call needs
    given = noise(2, 3, 7, 11), noise(4, 3, 3, 3), noise(4)
    assert_close(nc.conv2d(*given, padding=(1, 2)), nc.reference.conv2d(*given, padding=(1, 2)))


def test_one_array_in_two_roles_does_not_confuse_them(noise):
    same, x, weight = (noise(3, 2, 5, 5) for _ in range(3))
    nc.conv2d(weight=same, x=same, padding=1)
    assert_close(
        nc.conv2d(weight=weight, x=x, padding=1), nc.reference.conv2d(x, weight, padding=1)
    )


@pytest.mark.parametrize("equal", [True, 1.0, (True, 1), (1.0, 1)], ids=str)
def test_an_equal_option_of_the_wrong_type_still_raises(equal, noise):
    x = noise(1, 4, 6, 6)
    nc.max_pool2d(x, 2, (1, 1) if isinstance(equal, tuple) else 1)
    with pytest.raises(TypeError, match="stride"):
        nc.max_pool2d(x, 2, equal)


def test_views_short_forms_and_several_results_repeat(noise):
    unaligned = np.zeros(4 * 4 * 36 + 1, np.uint8)[1:].view(np.float32).reshape(1, 4, 6, 6)
    unaligned[:] = noise(1, 4, 6, 6)
    for x in 2 * [noise(1, 4, 6, 6), unaligned, noise(1, 4, 6, 12)[..., ::2], noise(4, 6, 6)]:
        assert_close(nc.avg_pool2d(x, 2), nc.reference.avg_pool2d(x, 2))
        assert_close(nc.global_max_pool2d(x), nc.reference.global_max_pool2d(x))
        results = (each.max_pool2d(x, 2, return_indices=True) for each in (nc, nc.reference))
        for ours, expected in zip(*results, strict=True):
            np.testing.assert_array_equal(ours, expected)
