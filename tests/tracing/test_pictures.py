"""What the pictures of a warp and of a block's steps show."""

import pytest

import numbaconv as nc
from tests.helpers import needs

pytest.importorskip("numba_cuda")
from tests.tracing import first_course
from tests.tracing.test_trace import traced_gather, transposer, zeros

pytestmark = needs("emulator")


def lanes_in(figure):
    """For each panel, by its title: the text in each column and row."""
    return {
        axes.get_title("left"): {text.get_position(): text.get_text() for text in axes.texts}
        for axes in figure.axes
    }


def test_lanes_on_sectors():
    panels = lanes_in(traced_gather[1, 64](zeros(200), zeros(64), 2, 1).plot_warp("# load", 1))
    expected = {divmod(2 * lane + 1, 8): str(lane) for lane in range(32)}
    assert panels == {"x (global), read: 8 sectors, 50% used": expected}


def test_lanes_on_banks():
    banks = lanes_in(transposer(34).plot_warp("# out"))["tile (shared), read: 2 passes, 1 conflict"]
    assert banks == {(34 * lane % 32, lane // 16): str(lane) for lane in range(32)}


def test_a_line_must_be_named_plainly():
    with pytest.raises(ValueError, match=r"just one of these(?s:.*)# in(?s:.*)# out"):
        transposer(32).plot_warp("tile")


def test_the_steps_of_a_reduction():
    with nc.emulate() as traces:
        first_course.run_tree_sum()
    in_shared = [[each for each in step if each.space == "shared"] for step in traces[0].steps()]
    writers = [len(each.threads) for step in in_shared for each in step if each.kind == "write"]
    assert writers == [64, 32, 16, 8, 4, 2, 1]
    (axes,) = traces[0].plot_steps(array="sums").axes
    written, read, both = 2, 1, 3
    assert axes.images[0].get_array()[:3].tolist() == [
        [written] * 64,
        [both] * 32 + [read] * 32,
        [both] * 16 + [read] * 16 + [0] * 32,
    ]
