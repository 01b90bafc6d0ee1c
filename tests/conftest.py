import gc

import numpy as np
import pytest
from hypothesis import settings

import numbaconv as nc
from numbaconv import dispatch
from numbaconv.cpu.runtime import limits as cpu_limits
from numbaconv.cpu.runtime import threads
from numbaconv.cuda.common import limits as cuda_limits
from numbaconv.functional import repeats
from tests.guards import Guards
from tests.helpers import DEVICES

gc.set_threshold(50_000)  # compiling makes millions of objects, and few of them are garbage
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def random():
    return np.random.default_rng(0)


def forget_plans():
    dispatch._choose.cache_clear()
    repeats.shared.cache_clear()


@pytest.fixture
def replan(monkeypatch):
    """Plan as if the machine had so many threads or multiprocessors, and other limits."""

    def replan(workers, **new_limits):
        threads.thread_count()  # starts the pool, as planning would
        monkeypatch.setattr(dispatch, "choose", lambda *given: dispatch._choose(*given, workers))
        for name, value in new_limits.items():
            monkeypatch.setattr(
                cpu_limits if hasattr(cpu_limits, name) else cuda_limits, name, value
            )
        forget_plans()

    yield replan
    forget_plans()


@pytest.fixture
def guarded(monkeypatch):
    """Fill results and scratch with NaN, between guard bytes. Call the fixture to check those."""
    guards = Guards()
    guards.install(monkeypatch)
    repeats.shared.cache_clear()  # earlier recordings have no guards
    yield guards.check
    repeats.shared.cache_clear()


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command; return its exit status or error message, and what it printed."""

    from numbaconv import cli  # the GPU's tests must run without its libraries

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["numbaconv", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, capsys.readouterr().out

    return run


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for marker in item.iter_markers("cuda"):
        (name,) = marker.args
        device = next(each for each in nc.devices() if each.name.startswith(name))
        if not device.available:
            pytest.skip(f"{name}: {device.reason}")


def pytest_addoption(parser):
    parser.addoption("--fuzz-seconds", type=float, default=0, help="for each random test")
