"""Loading and launching on a GPU. Each test has a process of its own, with a pretended driver."""

import textwrap
from pathlib import Path

from tests.helpers import needs, run_python

pytestmark = needs("emulator")
PRELUDE = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
import numpy as np, numbaconv as nc
from tests.pretend_gpu import cupy
from numbaconv.cuda.runtime import compiler, gpu
"""


def on_pretended_gpu(code, **environment):
    return run_python(PRELUDE + textwrap.dedent(code), **environment)


def test_a_second_process_neither_compiles_nor_assembles(tmp_path):
    forbid = "compiler.compile_ptx = compiler._assemble = lambda *_: sys.exit('again')\n"
    pool = 'print(nc.max_pool1d(np.float32([1, 4, 3, 2]), 2, device="cuda"))'
    for code in (pool, forbid + pool):
        assert on_pretended_gpu(code, NUMBA_CACHE_DIR=tmp_path) == "[4. 3.]"


def test_a_recording_serves_other_arrays_epilogues_and_frozen_layers():
    code = """
        from numbaconv.core.task import RELU, Epilogue
        from tests.helpers import assert_close

        random, made, record = np.random.default_rng(0), [], gpu.record
        gpu.record = lambda *given: made.append(record(*given)) or made[-1]
        noise = lambda: cupy.asarray(random.standard_normal((4, 4, 3, 3), np.float32))

        def check(x, weight, then, cache=None):
            (step,) = nc.conv2d.prepare(x, weight, padding=1, algorithm="gemm").steps
            if cache is not None:
                step.keep_weights_in(cache)
            assert step.fuse(then)
            expected = nc.reference.conv2d(x.get(), weight.get(), padding=1)
            expected += 0 if then.addend is None else then.addend.get()
            expected *= expected > 0 if then.activation else 1
            expected *= 1 if then.gate is None else then.gate.get() > 0
            assert_close(step.run()[0].get(), expected)

        same, frozen = noise(), [(noise(), {}) for _ in range(2)]
        check(same, same, Epilogue(same))  # one array in three roles must not be recorded as one
        for _ in range(2):
            for then in Epilogue(), RELU, Epilogue(noise()), Epilogue(gate=noise()):
                check(noise(), noise(), then)
        for _ in range(3):
            for weight, cache in frozen:
                check(noise(), weight, Epilogue(), cache)
        print(*(each and len(each.launches) for each in made))
    """
    assert on_pretended_gpu(code) == "2 2 2 2 None None 1 1"


def test_a_drivers_error_is_raised():
    code = """
        from cuda.bindings import driver
        driver.cuLaunchKernel = lambda *_: (driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS,)
        try:
            nc.max_pool1d(np.float32([1, 4, 3, 2]), 2, device="cuda")
        except RuntimeError as error:
            print(error)
    """
    assert on_pretended_gpu(code) == "the CUDA driver reports CUDA_ERROR_ILLEGAL_ADDRESS"
