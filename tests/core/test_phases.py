from itertools import product

from numbaconv.core.phases import count_phases, stride_phases
from numbaconv.core.window import Window


def test_the_phases_have_each_term_of_the_definition_once():
    length = 13
    for size, stride, dilation, before in product(
        range(1, 5), range(1, 7), range(1, 5), (-2, 0, 3)
    ):
        window = Window(size, stride, dilation, before)
        phases = stride_phases(window, length)
        terms = [
            (pixel, phase.origin + i + j * phase.dilation, tap)
            for phase in phases
            for i, pixel in enumerate(phase.pixels)
            for j, tap in enumerate(phase.taps)
        ]
        by_definition = [
            (output * stride + tap * dilation - before, output, tap)
            for output, tap in product(range(-20, 20), range(size))
        ]
        assert sorted(terms) == sorted(term for term in by_definition if 0 <= term[0] < length)
        assert len(phases) == count_phases(window)
