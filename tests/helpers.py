import os
import subprocess
import sys
import textwrap
import time
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import numbaconv as nc
from numbaconv import nn
from numbaconv.core.arrays import dense_steps
from numbaconv.profiling.fake_arrays import FakeArray
from numbaconv.profiling.ledger import Ledger

STORED = Path(__file__).parent / "stored"
TBB = Path(sys.prefix, "tbb", "lib", "libtbb.so.12")
needs_tbb = pytest.mark.skipif(not TBB.exists(), reason="make .venv/tbb/lib/libtbb.so.12")
TOLERANCES = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 1e-5, "float64": 1e-12}
ORDERS = {"contiguous": np.ascontiguousarray, "channels-last": nc.channels_last}
MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")
KERNELS = nc.functional.convolution.__all__ + nc.functional.pooling.__all__


def assert_close(result, expected, context="", tolerance=None):
    """The accuracy promise, for the result's type. A NaN fails it."""
    assert result.shape == expected.shape, context
    error = np.linalg.norm((result.astype(np.float64) - expected.astype(np.float64)).ravel())
    allowed = (tolerance or TOLERANCES[result.dtype.name]) * np.linalg.norm(
        expected.astype(np.float64).ravel()
    )
    assert error <= allowed, f"error {error:.3g} is over {allowed:.3g} {context}"


def is_channels_last(array):
    return np.moveaxis(array, 1, -1).flags.c_contiguous


def dtype_named(name):
    return pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else np.dtype(name)


def fake_array(*shape):
    """A channels-last float32 array with no memory behind it, for planning."""
    return FakeArray.new(Ledger(), shape, dense_steps(shape, True, 4), np.dtype(np.float32))


def run_python(code, **environment):
    """Run `code` in a new process, and return what it prints."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def seeds(request, usual):
    """The `usual` ones, and then new ones until `--fuzz-seconds` have passed."""
    deadline = time.monotonic() + request.config.getoption("--fuzz-seconds")
    yield from usual
    while time.monotonic() < deadline:
        yield time.time_ns() % 2**32


def needs(name):
    """Mark a test that runs CUDA kernels. `conftest.py` skips it where this device is missing."""
    return pytest.mark.cuda.with_args(name)


def on_device(name, *values, **options):
    """Parameters of a test, marked unless the device of this name is the CPU."""
    return pytest.param(*values, marks=() if name == "cpu" else needs(name), **options)


DEVICES = [on_device(each.name, each.name) for each in nc.devices() if each.available]


def interrupted_everywhere(work):
    """Run `work` with Ctrl-C at each call and return of a C function in turn. Yield after each."""
    for moment in count():
        moments = count()

        def interrupt(frame, event, _, moment=moment, moments=moments):
            is_ours = frame.f_globals.get("__name__", "").startswith(("numbaconv", "contextlib"))
            if is_ours and event in ("call", "c_return") and next(moments) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            work()
        except KeyboardInterrupt:
            yield  # while the traceback lives, as it does at a prompt
        else:
            return
        finally:
            sys.setprofile(None)


def every_layer():
    """A small network for 2x12x12 inputs, with one layer of each kind and each fusion."""
    seed = {"seed": np.random.default_rng(0)}

    def conv(channels, **options):
        return nn.Conv2d(channels, 4, 3, padding=1, **options, **seed)

    normalised = nn.Sequential(conv(4, bias=False), nn.BatchNorm2d(4))
    coarse = nn.Sequential(nn.MaxPool2d(2), nn.ConvTranspose2d(4, 4, 2, 2, **seed))
    return nn.Sequential(
        *(conv(2, bias=False), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.Residual(normalised), nn.ReLU(), nn.Residual(conv(4), nn.Tanh()), nn.ReLU()),
        *(nn.SkipConcat(coarse), conv(8), nn.ReLU(), nn.Residual(conv(4)), nn.AvgPool2d(4)),
        *(nn.Flatten(), nn.Dropout(0.2, **seed), nn.Linear(36, 3, **seed)),
    )


def train_briefly(model):
    """The losses of two steps with each optimizer."""
    x, losses = np.random.default_rng(0).standard_normal((3, 2, 12, 12), np.float32), []
    parameters = model.parameters()
    optimizers = nn.SGD(parameters), nn.SGD(parameters, momentum=0.9), nn.Adam(parameters)
    for optimizer in optimizers * 2:
        logits, saved = model.forward(x)
        loss, dlogits = nn.cross_entropy(logits, [0, 2, 1])
        optimizer.zero_grad()
        model.backward(saved, dlogits, needs_input=False)
        optimizer.step()
        losses.append(float(loss))
    return losses
