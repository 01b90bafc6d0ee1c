import pytest


@pytest.fixture
def always_on_kernels(monkeypatch):
    """Most tests have layers so small that PyTorch would be left to run them."""
    from numbaconv.torch import choice, modules, operators

    monkeypatch.setattr(choice, "convolves_faster", lambda *_: False)
    monkeypatch.setattr(choice, "pools_faster", lambda *_: False)
    monkeypatch.setattr(modules, "_routes", {})
    operators._remembered_call.cache_clear()
