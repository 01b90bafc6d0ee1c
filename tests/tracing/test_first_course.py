"""The programs of a first course give no false alarm, and their usual bugs are found."""

import runpy
from pathlib import Path

import pytest

import numbaconv as nc
from tests.helpers import needs

pytest.importorskip("numba_cuda")
from tests.tracing import first_course

pytestmark = needs("emulator")
PROGRAMS = [name.removeprefix("run_") for name in vars(first_course) if name.startswith("run_")]

# Each program's bugs: the right text, the wrong one, the fault, and a part of the line it names.
BUGS = {
    "saxpy": [
        ("(1), x.size, cuda", "(1), x.size + 1, cuda", r"at y\[1000\]", "y[index] +="),
        ("x.size, cuda.gridsize(1)", "x.size, cuda.blockDim.x", "race", "y[index] +="),
    ],
    "transpose": [
        ("cuda.syncthreads()  # the tile is full", "", "race", "= tile[across, down]"),
        (" and left + across < x.shape[1]", "", r"at x\[0, 45\]", "tile[down, across] = x"),
    ],
    "product": [
        ("cuda.syncthreads()  # both tiles are full", "", "race", "total += a_tile"),
        ("cuda.syncthreads()  # both tiles are used", "", "race", "_tile[down, across] ="),
        (" and k + across < depth", "", r"at a\[0, 70\]", "= a[row, k + across]"),
    ],
    "tree_sum": [
        ("cuda.syncthreads()  # a level is done", "", "race", "sums[thread] +="),
        ("cuda.atomic.add(total, 0, sums[0])", "total[0] += sums[0]", "race", "total[0] +="),
        (
            "sums[thread] = x[index] if index < x.size else float32(0)",
            "if index >= x.size: return\n    sums[thread] = x[index]",
            r"uninitialised read at sums\[\d+\]",
            "sums[thread] +=",
        ),
        (
            "cuda.syncthreads()  # a level is done\n        if thread < half:",
            "if thread < half:\n            cuda.syncthreads()",
            "a thread has left without coming to the barrier",
            "sums[thread] +=",
        ),
    ],
    "warp_sum": [
        (
            "value = x[own] if own < x.size else float32(0)",
            "if own >= x.size: return\n    value = x[own]",
            r"shuffle from lane \d+",
            "shfl_down_sync",
        ),
    ],
    "scan": [
        ("cuda.syncthreads()  # everyone has read", "", "race", "running[thread] +="),
        (" if thread >= reach else float32(0)", "", r"at running\[-1\]", "earlier = running"),
    ],
    "histogram": [
        ("bins[thread] = 0", "pass", "uninitialised read at bins", "bins"),
        ("cuda.atomic.add(bins, values[place], 1)", "bins[values[place]] += 1", "race", "+= 1"),
        ("(bins, values[place], 1)", "(bins, values[place] + 1, 1)", r"at bins\[10\]", "add(bins"),
    ],
    "laplacian": [
        ("0 < column < u.shape[1] - 1", "column < u.shape[1] - 1", r"at u\[1, -1\]", "beside ="),
        ("column < u.shape[1] - 1", "column < u.shape[1]", r"at u\[1, 50\]", "beside ="),
        ("out[row, column] = beside", "u[row, column] = beside", "race", "u[row"),
    ],
    "moving_sum": [
        ("thread, HALO,", "thread, THREADS,", r"uninitialised read at halo\[6", "+ halo"),
        ("array(HALO,", "array(THREADS,", r"at halo\[64\]", "halo[slot] ="),
    ],
    "bitonic_sort": [
        ("cuda.syncthreads()  # a round is done", "", "race", "keys[partner]"),
        ("cuda.syncthreads()  # all are sorted", "", "race", "x[thread] = keys"),
    ],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_right_program_passes_with_no_note(name):
    with nc.emulate() as traces:
        getattr(first_course, f"run_{name}")()
    assert [(trace.name, trace.notes) for trace in traces] == [(name, [])]


@pytest.mark.parametrize(
    ("name", "right", "wrong", "fault", "line"),
    [(name, *bug) for name in PROGRAMS for bug in BUGS[name]],
)
def test_a_bug_is_found_at_its_line(name, right, wrong, fault, line, tmp_path):
    text = Path(first_course.__file__).read_text("utf-8")
    assert text.count(right) == 1
    (script := tmp_path / "program.py").write_text(text.replace(right, wrong), "utf-8")
    with nc.emulate(), pytest.raises(RuntimeError, match=fault) as caught:
        runpy.run_path(str(script))[f"run_{name}"]()
    _, first_line = str(caught.value).split('program.py", line ')[1].splitlines()[:2]
    assert line in first_line
