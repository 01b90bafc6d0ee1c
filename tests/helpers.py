import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import numbaconv as nc

TOLERANCES = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-12}
ORDERS = {"contiguous": np.ascontiguousarray, "channels-last": nc.channels_last}
MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")


def assert_close(result, expected, context=""):
    """The accuracy promise, for the result's type. A NaN fails it."""
    assert result.shape == expected.shape, context
    error = np.linalg.norm((result - expected.astype(np.float64)).ravel())
    allowed = TOLERANCES[result.dtype.name] * np.linalg.norm(expected.ravel())
    assert error <= allowed, f"error {error:.3g} is over {allowed:.3g} {context}"


def is_channels_last(array):
    return np.moveaxis(array, 1, -1).flags.c_contiguous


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


def needs(name):
    """Skip a test where this device cannot be used."""
    device = next(each for each in nc.devices() if each.name.startswith(name))
    return pytest.mark.skipif(not device.available, reason=f"{name}: {device.reason}")
