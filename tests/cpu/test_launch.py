"""Workspaces, the sharing out of jobs, and what survives when one plan wraps another."""

from typing import NamedTuple

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.core import cache
from numbaconv.core.task import RELU
from numbaconv.cpu.conv.gemm import chunks
from numbaconv.cpu.runtime import limits, threads
from numbaconv.cpu.runtime.kernel import parallel, take_jobs
from numbaconv.cpu.runtime.launch import Launch
from numbaconv.cpu.runtime.workspace import Buffer, Workspace
from tests.helpers import MODES, assert_close


class Buffers(NamedTuple):
    marks: np.ndarray
    jobs: np.ndarray
    untouched: np.ndarray


def workspace_for(parts, jobs):
    marks, counts = Buffer(3, np.uint8), Buffer(jobs, is_zeroed=True)
    return Workspace(Buffers, parts, untouched=Buffer(5, np.float32), marks=marks, jobs=counts)


def test_each_part_has_its_own_buffers_and_each_job_is_taken_once(guarded, tmp_path, monkeypatch):
    @parallel
    def count_jobs(part, jobs, buffers):
        buffers.marks[:] = part.number
        for job in take_jobs(part, jobs):
            buffers.jobs[job] += 1

    monkeypatch.setattr(cache, "_folder", lambda: tmp_path)
    threads.thread_count()
    for parts, jobs in (1, 4), (5, 3), (5, 1000):
        workspace = workspace_for(parts, jobs)
        memory = Launch(count_jobs, jobs, workspace)()
        buffers = Buffers._make(
            memory[:, start:][:, : size * np.dtype(dtype).itemsize].view(dtype)
            for start, (size, dtype, _) in zip(
                workspace.layout[:, 0], workspace.buffers, strict=True
            )
        )
        assert memory.nbytes == workspace.bytes
        assert buffers.marks.tolist() == [[part] * 3 for part in range(parts)]
        assert buffers.jobs.sum(axis=0).tolist() == [1] * jobs
        assert np.isnan(buffers.untouched).all()
        assert all((row.ctypes.data - memory.ctypes.data) % 64 == 0 for row in buffers.jobs)
        guarded()


def test_there_are_only_as_many_parts_as_memory_allows():
    assert workspace_for(64, limits.SCRATCH_BYTES // 8 // 4 + 1).parts == 3
    assert workspace_for(64, limits.SCRATCH_BYTES).parts == 1


@pytest.mark.parametrize("mode", MODES)
def test_a_padding_mode_keeps_the_epilogue_and_the_packed_weights(mode, random):
    x = nc.channels_last(random.standard_normal((2, 16, 9, 10), np.float32))
    weight = random.standard_normal((16, 1, 3, 3), np.float32)
    options = {"padding": 1, "groups": 16, "padding_mode": mode}
    expected = np.maximum(nc.reference.conv2d(x, weight, **options) + x, 0)
    (step,) = nc.conv2d.prepare(x, weight, **options, algorithm="depthwise").steps
    step.keep_weights_in({})
    assert step.fuse(RELU._replace(addend=x))
    assert_close(step.run()[0], expected)
    weight[:] = 0
    assert_close(step.run()[0], expected)


def test_an_epilogue_is_applied_where_infinite_weights_go_to_a_plan_that_cannot_fuse(
    random, replan, monkeypatch
):
    monkeypatch.setattr(chunks, "TABLE_BYTES", 1000)
    replan(2)
    x = nc.channels_last(random.standard_normal((2, 16, 5, 6), np.float32))
    weight = random.standard_normal((16, 1, 3, 3), np.float32)
    weight[3, 0, 0, 0] = np.inf
    options = {"padding": 1, "groups": 16}
    (step,) = nc.conv2d.prepare(x, weight, **options, algorithm="depthwise").steps
    assert step.fuse(RELU._replace(addend=x))
    expected = np.maximum(nc.reference.conv2d(x, weight, **options) + x, 0)
    np.testing.assert_allclose(step.run()[0], expected, atol=1e-5)
