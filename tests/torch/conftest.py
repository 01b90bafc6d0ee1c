import pytest

from numbaconv.functional import repeats


@pytest.fixture
def always_on_kernels(monkeypatch):
    """Most tests have layers so small that PyTorch would be left to run them."""
    from numbaconv.torch import choice

    monkeypatch.setattr(choice, "convolves_faster", lambda *_: False)
    monkeypatch.setattr(choice, "pools_faster", lambda *_: False)
    repeats.shared.cache_clear()
    yield
    repeats.shared.cache_clear()


@pytest.fixture
def no_inductor(monkeypatch):
    from numbaconv.torch import internals

    monkeypatch.setattr(internals, "has_cpp_compiler", lambda: False)


@pytest.fixture
def inductor():
    from numbaconv.torch import internals

    if not internals.has_cpp_compiler():
        pytest.skip("there is no C++ compiler")
