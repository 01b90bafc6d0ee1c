"""The contract's promises of arithmetic, for every algorithm of every device, in every pass."""

from itertools import product

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.core.task import Pass
from tests.helpers import ORDERS, assert_close, dtype_named, on_device

# The shapes of x and of the weight, and the options.
CASES = [
    ((2, 18, 10, 9), (20, 18, 3, 3), {"padding": 1}),
    ((1, 2, 12, 13), (3, 2, 3, 5), {"padding": (0, 2)}),
    ((2, 8, 9, 10), (8, 1, 3, 3), {"padding": 1, "groups": 8}),
    ((1, 8, 9, 8), (16, 8, 3, 3), {"padding": 2, "stride": 2}),
    ((1, 4, 9, 10), (4, 1, 3, 3), {"padding": 1, "groups": 4, "padding_mode": "reflect"}),
]
CPU_CASES = [
    ((2, 40, 17, 14), (70, 40, 3, 3), {"padding": 2, "dilation": 2}),
    ((1, 17, 4, 9, 8), (32, 17, 3, 3, 3), {"padding": 1}),
    ((2, 16, 9, 11), (32, 16, 5, 5), {"padding": 2, "padding_mode": ("circular", "zeros")}),
    ((3, 160, 5, 4), (96, 160, 3, 3), {"padding": 1}),  # `gemm` skips its padding
    ((2, 16, 40), (16, 16, 3), {"padding": 1}),
]
OPERANDS = {"y": ("x", "weight"), "input": ("dy", "weight"), "weight": ("x", "dy")}


class Subject:
    """One pass of one case, by one algorithm."""

    def __init__(self, shapes, options, result, order, dtype, **placement):
        self.options, self.result, self.order, self.dtype = options, result, order, dtype
        self.placement, self.name = placement, f"conv{len(shapes[0]) - 2}d"
        y = getattr(nc.reference, self.name)(*map(np.zeros, shapes), **options)
        self.shapes = dict(zip(("x", "weight", "dy"), (*shapes, y.shape), strict=True))

    def __repr__(self):
        return f"{self.result} of {self.shapes} {self.options} in {self.order}"

    def operands(self, *makers):
        pairs = zip(OPERANDS[self.result], makers, strict=True)
        return [make(self.shapes[name]).astype(self.dtype) for name, make in pairs]

    def _call(self, library, operands):
        arrays = {name: np.zeros(shape, self.dtype) for name, shape in self.shapes.items()}
        arrays |= zip(OPERANDS[self.result], map(ORDERS[self.order], operands), strict=True)
        if self.result == "y":
            return getattr(library, self.name), {"x": arrays["x"], "weight": arrays["weight"]}
        return getattr(library, f"{self.name}_backward"), arrays | {"needs": [self.result]}

    def _run(self, library, operands, **more):
        function, given = self._call(library, operands)
        results = function(**given, **self.options, **more)
        return results if self.result == "y" else getattr(results, self.result)

    def task(self):
        function, given = self._call(nc, self.operands(np.zeros, np.zeros))
        device = self.placement["device"]
        return function.prepare(**given, **self.options, device=device).steps[0].task

    def run(self, *operands):
        return self._run(nc, operands, **self.placement).astype(np.float64)

    def reference(self, *operands):
        return self._run(nc.reference, operands)


@pytest.fixture(
    params=[
        on_device(
            device.name,
            (device.name, algorithm, dtype),
            id=f"{device.name}-{algorithm.name}-{dtype}",
        )
        for device in nc.devices()
        for algorithm in device.algorithms
        if Pass.CONV in algorithm.planners
        for dtype in {
            "tensor_core": ["bfloat16"],
            "winograd": ["float32", "float64"],
            "fft": ["float32", "float64"],
        }.get(algorithm.name, ["float32"])
    ]
)
def subjects(request):
    """List every pass of these cases that the algorithm accepts. The orders take turns."""
    device, algorithm, dtype = request.param

    def subjects(results=OPERANDS, cases=None):
        are_usual, cases = not cases, cases or CASES + CPU_CASES * (device == "cpu")
        placement, found = {"device": device, "algorithm": algorithm.name}, []
        for (number, (*shapes, options)), result in product(enumerate(cases), results):
            order = [*ORDERS][number % 2 - 1]
            found.append(Subject(shapes, options, result, order, dtype_named(dtype), **placement))
        found = [each for each in found if not algorithm.rejection(each.task())]
        if not (found or are_usual):
            pytest.skip("the algorithm accepts none of these cases")
        assert found
        return found

    return subjects


def sparse(random, density, scale=1.0):
    """Positive values of very different sizes, among zeros."""
    return lambda shape: scale * random.lognormal(0, 2, shape) * (random.random(shape) < density)


@pytest.mark.parametrize("scales", [(1, 1), (-1e-22, 1e-3), (1e20, -1e-30)], ids=str)
def test_signs_and_zeros(subjects, scales, random):
    for subject in subjects():
        densities = (0.05, 0.02) if subject.result == "weight" else (0.02, 0.3)
        operands = subject.operands(*map(sparse, [random] * 2, densities, scales))
        result, right = subject.run(*operands), subject.reference(*operands)
        np.testing.assert_array_equal(np.sign(result), np.sign(right), str(subject))


def test_integers(subjects, random):
    for subject in subjects():
        # bfloat16 has eight bits, so its sums must stay small.
        most, density = (2, 0.3) if subject.dtype == dtype_named("bfloat16") else (255, 1)
        operands = subject.operands(
            lambda shape, most=most: random.integers(0, most, shape),
            lambda shape, p=density: random.integers(-3, 4, shape) * (random.random(shape) < p),
        )
        np.testing.assert_array_equal(
            subject.run(*operands), subject.reference(*operands), str(subject)
        )


def test_locality(subjects, random):
    """The outlier lies in a corner, since elsewhere it meets every tap of a weight gradient."""
    for subject in subjects():
        on_cpu, is_weight = subject.placement["device"] == "cpu", subject.result == "weight"
        marks = [np.nan, -9999, *[np.inf, 30, 300, 1e3, 3e4, 1e7, 1e30, -3e38] * on_cpu]
        for spoiled in range(1 + is_weight):
            operands = subject.operands(*[random.standard_normal] * 2)
            place = (0, 1, *[0 if is_weight else 3] * (operands[0].ndim - 2))
            indicators = [np.ones_like(each) for each in operands]
            indicators[spoiled][...] = operands[spoiled][place] = 0
            indicators[spoiled][place] = 1
            is_clear = subject.reference(*indicators) == 0
            right = subject.reference(*operands)
            allowed = 2e-4 * np.sqrt(np.mean(right**2))
            if subject.dtype == dtype_named("bfloat16"):
                allowed += np.abs(right) / 256
            for mark in marks:
                operands[spoiled][place] = mark
                # By the definition, a NaN in dy is also multiplied by the zeros of the padding.
                is_checked = is_clear & np.isfinite(subject.reference(*operands))
                errors = np.abs(subject.run(*operands) - right)
                assert is_checked.any()
                assert (errors <= allowed)[is_checked].all(), (subject, mark)


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_non_finite_weights(subjects, value, random):
    for subject in subjects(["y", "input"]):
        source, weight = subject.operands(lambda shape: 1 + random.random(shape), random.random)
        weight[(0,) * weight.ndim], weight[(-1,) * weight.ndim] = value, -value
        result, right = subject.run(source, weight), subject.reference(source, weight)
        is_finite = np.isfinite(right)
        np.testing.assert_array_equal(result[~is_finite], right[~is_finite], str(subject))
        assert_close(result[is_finite].astype(subject.dtype), right[is_finite], str(subject))


def pixel_cnn_mask(weight):
    weight[..., 1, 2:] = weight[..., 2:, :] = 0


@pytest.mark.parametrize(
    ("shape", "padding", "mask", "later", "earlier"),
    [
        ((37,), "causal", None, np.s_[..., 18:], np.s_[..., :18]),
        ((37,), 0, None, np.s_[..., 19:], np.s_[..., :17]),
        ((9, 10), "causal", None, np.s_[..., 5:, :], np.s_[..., :5, :]),
        ((9, 10), [1, (2, 0)], None, np.s_[..., 6:], np.s_[..., :6]),
        ((4, 5, 6), [(2, 0), 1, 1], None, np.s_[..., 2:, :, :], np.s_[..., :2, :, :]),
        ((9, 10), 1, pixel_cnn_mask, np.s_[..., 5:, :], np.s_[..., :5, :]),
    ],
    ids=["1-D causal", "1-D valid", "2-D causal", "one causal axis", "video", "masked"],
)
def test_causality(subjects, shape, padding, mask, later, earlier, random):
    cases = [
        (
            (1, 16, *shape),
            (16, 16 // groups, *[3] * len(shape)),
            {"padding": padding, "groups": groups},
        )
        for groups in (1, 16)
    ]
    for subject in subjects(["y", "input"], cases):
        source, weight = subject.operands(*[random.standard_normal] * 2)
        if mask:
            mask(weight)
        # A gradient flows the other way.
        changed, kept = (later, earlier) if subject.result == "y" else (earlier, later)
        before = subject.run(source, weight)
        source[changed] = 1000 * random.standard_normal(source[changed].shape)
        after = subject.run(source, weight)
        assert after[kept].tobytes() == before[kept].tobytes(), subject
        assert (after != before).any()


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_averages_of_integers_are_correctly_rounded(device, order, random):
    x = order(np.float32(random.integers(0, 256, (2, 20, 21, 21))))
    for name, options in [
        ("avg_pool2d", {"kernel_size": 3}),
        ("avg_pool2d", {"kernel_size": 7, "stride": 2, "padding": 2, "count_include_pad": False}),
        ("adaptive_avg_pool2d", {"output_size": 4}),
        ("global_avg_pool2d", {}),
    ]:
        y = getattr(nc, name)(x, **options, device=device)
        np.testing.assert_array_equal(y, np.float32(getattr(nc.reference, name)(x, **options)))
    for dtype, channels in product(["float32", "float64"], [1, 20]):
        ones = order(np.ones((1, channels, 7, 7), dtype))  # 49 * (1 / 49) is not 1
        assert (nc.avg_pool2d(ones, 7, device=device) == 1).all()
        assert (nc.global_avg_pool2d(ones, device=device) == 1).all()
        assert (nc.avg_pool2d_backward(49 * ones[..., :1, :1], ones, 7, device=device) == 1).all()
