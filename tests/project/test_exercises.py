"""Each exercise's starter fails for the reason that it is meant to, and its solution passes."""

import json
import re
from pathlib import Path

import pytest

from tests.helpers import needs

pytest.importorskip("numba_cuda")
from checker import EXERCISES, check
from solutions import solved

pytestmark = needs("emulator")
NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "11_exercises.ipynb"
COMPLAINTS = {
    "add_bias": "sectors are over the budget",
    "convolve": r"out-of-bounds read of 4 bytes at x\[-1\]",
    "average_pool": "float64 crept in",
    "reverse_blocks": "race: read of slots",
    "transpose": "bank conflicts are over the budget",
    "block_sums": "uninitialised read at sums",
    "input_gradient": "race: .* dx",
}


@pytest.fixture(scope="module")
def starters():
    cells, names = json.loads(NOTEBOOK.read_text("utf-8"))["cells"], {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]).partition("\ncheck(")[0], names)
    return names


@pytest.mark.parametrize("name", EXERCISES)
def test_the_starter_fails_and_the_solution_passes(name, starters):
    verdict = check(starters[name])
    assert not verdict.passed
    assert re.search(COMPLAINTS.get(name, "results are wrong"), verdict.message), verdict
    assert (verdict := check(getattr(solved, name))).passed, verdict


def test_a_right_kernel_without_shared_memory_is_over_budget(monkeypatch):
    monkeypatch.setitem(EXERCISES, "convolve", EXERCISES["convolve_shared"])
    assert "global reads are over the budget" in check(solved.convolve).message
