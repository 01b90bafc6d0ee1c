"""Dask arrays give lazy results that equal those in memory, however they are chunked."""

import os
import pickle
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import numbaconv as nc
from tests.helpers import MODES, assert_close, dtype_named, is_channels_last, run_python

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")


def compute(lazy):
    """The values, once each chunk has proved to have the promised shape and type."""
    chunks = dask.compute(*lazy.to_delayed().flat, scheduler="sync")
    nested = np.empty(lazy.numblocks, object)
    for index, chunk in zip(np.ndindex(lazy.numblocks), chunks, strict=True):
        shape = tuple(sizes[number] for sizes, number in zip(lazy.chunks, index, strict=True))
        assert (chunk.shape, chunk.dtype) == (shape, lazy.dtype)
        nested[index] = chunk
    return np.block(nested.tolist())


def assert_same(function, x, chunks, *arguments, **options):
    expected = function(x, *arguments, **options)
    lazy = function(da.from_array(x, chunks), *arguments, **options)
    pairs = zip(lazy, expected, strict=True) if type(expected) is tuple else [(lazy, expected)]
    for result, values in pairs:
        np.testing.assert_array_equal(compute(result), values, strict=True)


def unreadable(shape, chunks, dtype=np.float64):
    """An array whose chunks fail the test when computed."""

    def fail(chunk):
        pytest.fail("a chunk was computed")

    return da.empty(shape, chunks=chunks).map_blocks(fail, meta=np.empty((0,) * len(shape), dtype))


@st.composite
def cases(draw, channels, widest_padding):
    """Whole numbers, so that results are exact and maxima tie; chunks of any size, even none."""
    rank = draw(st.sampled_from([1, 1, 1, 2, 2, 3]))

    def per_axis(values):
        return [draw(values) for _ in range(rank)]

    def chunks_of(length, most_cuts):
        cuts = draw(st.lists(st.integers(0, length), max_size=most_cuts))
        return tuple(stop - start for start, stop in pairwise([0, *sorted(cuts), length]))

    shape = (draw(st.integers(1, 2)), channels, *per_axis(st.integers(1, 24 // rank)))
    most_cuts = (1, 2) + ((8, 3, 2)[rank - 1],) * rank
    x = np.random.default_rng(draw(st.integers(0, 99))).integers(-9, 10, shape) * 1.0
    side = st.integers(0, widest_padding // rank)
    sides = per_axis(st.tuples(side, side))
    options = {
        "stride": per_axis(st.sampled_from([1, 1, 2, 3, 7])),
        "dilation": per_axis(st.sampled_from([1, 1, 2, 5])),
        "padding": draw(st.sampled_from([sides, sides, sides, "same", "causal"])),
    }
    return x, tuple(map(chunks_of, shape, most_cuts)), per_axis(st.integers(1, 4)), options


def assert_same_if_valid(name, x, chunks, *arguments, **options):
    function = getattr(nc, f"{name}{x.ndim - 2}d")
    try:
        nc.explain(function, x, *arguments, **options)
    except ValueError:
        reject()
    assert_same(function, x, chunks, *arguments, **options, algorithm="direct")


@settings(max_examples=200)
@given(cases(4, 30), st.sampled_from([1, 2, 4]), st.tuples(*[st.sampled_from(MODES)] * 3))
def test_any_convolution(case, groups, modes):
    x, chunks, kernel, options = case
    random = np.random.default_rng(0)
    weight = random.integers(-99, 100, (2 * groups, 4 // groups, *kernel)) * 1.0
    bias = np.arange(2.0 * groups)
    options |= {"groups": groups, "padding_mode": modes[: len(kernel)]}
    assert_same_if_valid("conv", x, chunks, weight, bias, **options)


@settings(max_examples=80)
@given(cases(2, 4), st.booleans())
def test_any_max_pool(case, ceil_mode):
    x, chunks, kernel, options = case
    options |= {"ceil_mode": ceil_mode, "return_indices": True}
    assert_same_if_valid("max_pool", x, chunks, kernel, **options)


@settings(max_examples=120)
@given(cases(2, 4), st.booleans(), st.booleans(), st.sampled_from([None, None, None, 3]))
def test_any_average_pool(case, ceil_mode, counts_padding, divisor):
    x, chunks, kernel, options = case
    options |= {"ceil_mode": ceil_mode, "count_include_pad": counts_padding}
    assert_same_if_valid("avg_pool", x, chunks, kernel, **options, divisor_override=divisor)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", [(5, 0), (0, 5), (3, 20), (20, 3)])
@pytest.mark.parametrize("stride", [1, 2, 30])
def test_padding_that_reads_distant_chunks(mode, padding, stride):
    options = {"stride": stride, "padding": [padding], "padding_mode": mode, "algorithm": "direct"}
    assert_same(nc.conv1d, np.arange(1.0, 9), 1, np.array([1.0, 10]), 0.5, **options)


def test_an_average_does_not_count_what_hangs_over_the_padding():
    x = da.ones(6, chunks=2)
    y = nc.avg_pool1d(x, 4, 3, padding=1, ceil_mode=True, algorithm="direct")
    assert compute(y).tolist() == [3 / 4, 1, 1 / 2]


@pytest.mark.parametrize("shape", [(9, 8), (3, 9, 8), (0, 3, 9, 8)])
def test_forms(random, shape):
    x = random.integers(-9, 10, shape) * 1.0
    weight, bias = (np.eye(3), 2.0) if x.ndim == 2 else (np.ones((2, 3, 3, 3)), [1, 2])
    chunks = (*shape[:-2], (4, 0, 5), 3)
    assert_same(nc.conv2d, x, chunks, weight, bias, padding=1, algorithm="direct")
    assert_same(nc.max_pool2d, x, chunks, 2, return_indices=True, algorithm="direct")
    assert_same(nc.avg_pool2d, x, chunks, 2, algorithm="direct")


@pytest.mark.parametrize("dtype", ["uint8", ">f8"])
def test_values_of_other_dtypes(random, dtype):
    x = random.integers(0, 256, (9, 8)).astype(dtype)
    assert_same(nc.conv2d, x, 4, np.ones((3, 3)), 0.0, algorithm="direct")
    assert_same(nc.max_pool2d, x, 4, 3, return_indices=True, algorithm="direct")


@pytest.mark.parametrize(
    ("given", "maximum", "average", "convolved"),
    [
        ("int16", "int16", "float64", "float16"),
        ("bool", "bool", "float64", "float16"),
        (">f4", "float32", "float32", "float32"),
        ("bfloat16", "bfloat16", "bfloat16", "float32"),
    ],
)
def test_result_dtypes(given, maximum, average, convolved):
    x = unreadable((8,), 4, dtype_named(given))
    results = nc.max_pool1d(x, 2), nc.avg_pool1d(x, 2), nc.conv1d(x, np.ones(3, np.float16), 1.0)
    assert [y.dtype for y in results] == [*map(dtype_named, (maximum, average, convolved))]


def test_a_chain_with_default_algorithms_on_threads(random):
    x = nc.channels_last(random.standard_normal((2, 8, 40, 40), np.float32))
    weight = random.standard_normal((16, 8, 2, 2), np.float32)

    def features(x):
        return nc.max_pool2d(nc.conv2d(x, weight, padding="same", padding_mode="reflect"), 2)

    lazy = features(da.from_array(x, (1, 8, 20, 20)).map_blocks(nc.channels_last, meta=x))
    assert_close(lazy.compute(scheduler="threads"), features(x))
    assert is_channels_last(lazy.to_delayed()[0, 0, 0, 0].compute())


def test_the_result_keeps_the_chunks():
    x = unreadable((3, 4, 25, 20), ((2, 1), (1, 3), (12, 12, 1), (6, 14)))
    for padding in ("same", "causal"):
        y = nc.conv2d(x, np.ones((4, 1, 4, 9)), None, 1, padding, groups=4, padding_mode="reflect")
        assert y.chunks == x.chunks
    assert nc.conv2d(x, np.ones((5, 4, 3, 3))).chunks == ((2, 1), (5,), (12, 11), (6, 12))
    assert nc.max_pool2d(x, 2).chunks == ((2, 1), (1, 3), (6, 6), (3, 7))
    far = nc.conv1d(unreadable((9,), 3), np.ones(1), padding=20)
    assert far.chunks == ((23, 3, 23),)


def test_a_chunk_reads_only_its_neighbours():
    def fail_in_the_middle(chunk, block_id):
        assert block_id[0] in (0, 1, 9)
        return chunk

    x = da.arange(100.0, chunks=10).map_blocks(fail_in_the_middle, meta=np.empty(0))
    y = nc.conv1d(x, np.ones(3), 0.0, padding=1, padding_mode="circular", algorithm="direct")
    assert y[:2].compute().tolist() == [100, 3]


def test_a_huge_array_costs_nothing_until_computed():
    x = unreadable((2**22, 2**22), 2**20)
    assert nc.conv2d(x, np.ones((3, 3)), padding=1).shape == x.shape
    explanation = nc.explain(nc.max_pool2d, x, 3, 1)
    assert explanation.problem.startswith(f"max_pool2d 1x1x{2**20 + 2}x{2**20 + 2} ")


def test_indices_beyond_32_bits():
    x = da.zeros((2**20, 2**20), chunks=((2**20 - 2, 2),) * 2)
    _, indices = nc.max_pool2d(x, 2, return_indices=True, algorithm="direct")
    assert indices[-1, -1].compute() == (2**20 - 2) * (2**20 + 1)


def test_the_graph_is_linear_and_holds_the_weights_once(random):
    weight = random.random((128, 128, 3, 3))
    for side in (4, 16):
        x = da.ones((128, 8 * side, 8 * side), chunks=(128, 8, 8))
        graph = dict(nc.conv2d(x, weight, padding=1, padding_mode="circular").dask)
        assert len(graph) <= 12 * side**2 + 1
        # Tasks travel one by one, so weights that they share in memory would count many times.
        assert sum(len(pickle.dumps(task)) > weight.nbytes for task in graph.values()) == 1


def test_later_edits_to_the_weights_change_nothing():
    x, weight, bias = da.ones(6, chunks=2), np.ones(3), np.zeros(1)
    first = nc.conv1d(x, weight, bias, algorithm="direct")
    assert first.name == nc.conv1d(x, weight, bias, algorithm="direct").name
    weight += 1
    second = nc.conv1d(x, weight, bias, algorithm="direct")
    bias += 1
    third = nc.conv1d(x, weight, bias, algorithm="direct")
    dilated = nc.conv1d(x, weight, bias, dilation=2, algorithm="direct")
    results = [y.tolist() for y in dask.compute(first, second, third, dilated)]
    assert results == [[3] * 4, [6] * 4, [7] * 4, [7] * 2]


def test_chunks_that_are_not_what_the_array_says():
    thin = da.ones(6, chunks=3).map_blocks(lambda chunk: chunk[:1], meta=np.empty(0))
    with pytest.raises(ValueError, match=r"shape that x\.chunks gives"):
        nc.max_pool1d(thin, 6).compute()
    halves = da.ones(6, chunks=3).map_blocks(lambda chunk: chunk / 2, meta=np.empty(0, int))
    assert nc.max_pool1d(halves, 6, algorithm="direct").compute() == [0.5]


X, W = unreadable((1, 1, 8), 4), np.ones((1, 1, 1))


class Labelled:
    """Wraps a Dask array as xarray does."""

    __array__, __dask_graph__ = staticmethod(X.__array__), staticmethod(X.__dask_graph__)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("x", lambda: nc.conv_transpose1d(X, W)),
        ("x", lambda: nc.conv1d_backward(np.ones(X.shape), X, W)),
        ("dy", lambda: nc.conv1d_backward(X, np.ones(X.shape), W)),
        ("x", lambda: nc.max_pool1d_backward(np.ones(X.shape), X, 1)),
        ("x", lambda: nc.avg_pool1d_backward(np.ones(X.shape), X, 1)),
        ("x", lambda: nc.adaptive_avg_pool1d(X, 2)),
        ("x", lambda: nc.global_max_pool1d(X)),
        ("weight", lambda: nc.conv1d(X, unreadable((1, 1, 1), 1))),
        ("bias", lambda: nc.conv1d(X, W, unreadable((1,), 1))),
        ("x", lambda: nc.reference.conv1d(X, W)),
        ("x", lambda: nc.channels_last(X)),
        ("x", lambda: nc.nn.Conv1d(1, 1, 1)(X)),
        ("x", lambda: nc.conv1d(Labelled(), W)),
    ],
)
def test_nothing_is_loaded_silently(name, call):
    with pytest.raises(TypeError, match=rf"{name} is backed by Dask.*{name}\.compute\(\)"):
        call()


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, r"result\.store\(out\)", lambda: nc.conv1d(X, W, out=np.ones(X.shape))),
        (TypeError, r"result\.store\(out\)", lambda: nc.max_pool1d(X, 1, out=np.ones(X.shape))),
        (TypeError, "out is a Dask array", lambda: nc.avg_pool1d(np.ones(X.shape), 1, out=X)),
        (TypeError, "complex128", lambda: nc.conv1d(X.astype(complex), W)),
        (TypeError, "MaskedArray", lambda: nc.conv1d(da.ma.masked_invalid(X), W)),
        (ValueError, "compute_chunk_sizes", lambda: nc.max_pool1d(X[X > 0], 2)),
        (ValueError, "2 channels, got 1", lambda: nc.conv1d(X, np.ones((1, 2, 1)))),
        (ValueError, "kernel_size spans 9", lambda: nc.avg_pool1d(X, 9)),
        (ValueError, "'winograd' cannot run", lambda: nc.conv1d(X, W, algorithm="winograd")),
        (ValueError, "device must be", lambda: nc.conv1d(X, W, device="tpu")),
    ],
)
def test_bad_arguments_fail_at_once(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_dask_is_not_imported_and_its_expressions_are_refused():
    code = """
        import sys
        import numbaconv as nc
        nc.explain(nc.conv1d, [1.0], [1.0])
        assert "dask" not in sys.modules
        import dask.array as da
        try:
            nc.conv1d(da.ones(4), [1.0])
        except TypeError as error:
            print(error)
    """
    assert "query-planning" in run_python(code, DASK_ARRAY__QUERY_PLANNING=True)


def test_on_a_cluster(random):
    distributed = pytest.importorskip("distributed")
    x, weight = random.integers(-9, 10, (2, 4, 20, 20)) * 1.0, np.arange(36.0).reshape(2, 2, 3, 3)

    def features(x):
        options = {"groups": 2, "padding_mode": "circular", "algorithm": "direct"}
        y = nc.conv2d(x, weight, [1.0, 2.0], padding=1, **options)
        return nc.max_pool2d(y, 3, 2, return_indices=True, algorithm="direct")

    expected = features(x)  # first, so that the workers find the kernels compiled
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    local["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # or it needs port 8787 free
    with (
        mock.patch.dict(os.environ),  # the cluster sets thread counts there, and leaves them
        distributed.LocalCluster(n_workers=2, **local) as cluster,
        distributed.Client(cluster),
    ):
        results = dask.compute(*features(da.from_array(x, (1, 3, 7, 7))))
    np.testing.assert_equal(results, expected)


def test_a_chunk_in_the_middle_of_a_causal_axis_is_causal_too(random):
    x, weight = (random.standard_normal(s, np.float32) for s in [(1, 32, 96, 64), (32, 32, 3, 3)])

    def filtered():
        chunked = da.from_array(x.copy(), chunks=(1, 32, 48, 64))
        return compute(nc.conv2d(chunked, weight, padding=[(2, 0), 1]))

    before, x[:, :, 70:] = filtered(), 5
    np.testing.assert_array_equal(filtered()[:, :, :70], before[:, :, :70])
