"""What only a GPU can show: CuPy arrays, streams, and agreement with the emulator."""

import sys
from contextlib import contextmanager
from itertools import product

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.core.formulas import batch_norm
from numbaconv.functional import elementwise
from tests.helpers import ORDERS, assert_close, every_layer, needs, train_briefly

pytestmark = needs("cuda")
cupy = sys.modules.get("cupy")
SLACK = {"float32": 2e-6, "float16": 2e-3}


def to_gpu(array):
    return nc.core.arrays.to_gpu(array, 0)


def has_tensor_cores():
    return cupy.cuda.runtime.getDeviceProperties(0)["major"] >= 8


def every_kernel(arrange, **place):
    """Calls that between them launch every kernel, with ragged sizes."""
    random = np.random.default_rng(0)

    def noise(*shape):
        array = random.standard_normal(shape, np.float32)
        return arrange(array) if array.ndim > 2 else array

    move = place.pop("move", lambda array: array)
    for algorithm, channels, filters, options in [
        ("gemm", 8, 132, {"padding": 1}),
        ("gemm", 5, 7, {"stride": 4, "padding": 2, "padding_mode": "reflect"}),
        ("tiled", 3, 5, {"stride": (1, 2), "padding": 1}),
        ("stencil", 3, 5, {"stride": (1, 2), "padding": 1}),
        ("depthwise", 8, 8, {"groups": 8, "padding": 1}),
        ("depthwise", 8, 8, {"groups": 8, "dilation": 2}),
        ("direct", 3, 2, {"padding": 2, "padding_mode": "circular"}),
    ]:
        x, bias = noise(3, channels, 11, 13), noise(filters)
        weight = noise(filters, channels // options.get("groups", 1), 3, 3)
        x, weight, bias = map(move, (x, weight, bias))
        options |= place | {"algorithm": algorithm}
        y = nc.conv2d(x, weight, bias, **options)
        needed = ["input", "bias"] + ["weight"] * (algorithm != "tiled")
        yield y
        yield from (
            each
            for each in nc.conv2d_backward(y, x, weight, **options, needs=needed)
            if each is not None
        )
    for dtype in ("f2", "f4") if has_tensor_cores() else ():
        x, weight = move(noise(2, 20, 7, 9).astype(dtype)), move(noise(24, 20, 3, 3).astype(dtype))
        options = place | {"algorithm": "tensor_core", "precision": "tf32"}
        dy = move(noise(2, 24, 5, 7).astype(dtype))
        yield from (nc.conv2d(x, weight, **options), *nc.conv2d_backward(dy, x, weight, **options))
    for name, algorithm in product(("max_pool2d", "avg_pool2d"), ("auto", "direct")):
        options = place | {"algorithm": algorithm}
        for pool, window in ((name, (3, 2, 1)), (f"adaptive_{name}", (2,))):
            y = getattr(nc, pool)(x, *window, **options)
            yield y
            yield getattr(nc, f"{pool}_backward")(y, x, *window, **options)
        yield getattr(nc, f"global_{name}")(move(noise(1, 2, 33, 35)), **options)
    for channels in (5, 8):
        x, mean = move(noise(3, channels, 11, 13)), move(noise(channels))
        yield elementwise.apply(batch_norm.normalise, [x], [mean] * 3, **place)
        yield from elementwise.channel_sums(batch_norm.normalise_sums, 2, [x, x], [mean], **place)


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_every_kernel_behaves_like_the_emulator(order):
    """Not bit for bit: the assembler may fuse a multiplication and an addition."""
    pairs = zip(
        every_kernel(order, device="cuda"), every_kernel(order, device="emulator"), strict=True
    )
    for result, emulated in pairs:
        np.testing.assert_allclose(
            result, emulated, rtol=0, atol=SLACK[result.dtype.name] * abs(emulated).max()
        )


@pytest.mark.parametrize(("order", "multiprocessors"), [*product(ORDERS, [1, 132])])
def test_every_kernel_on_its_own_memory(order, multiprocessors, replan):
    """With no pool, each array is an allocation whose ends compute-sanitizer knows."""
    replan(multiprocessors)
    with cupy.cuda.using_allocator(None):
        for result in every_kernel(ORDERS[order], move=to_gpu):
            assert np.isfinite(result.get()).all()


@pytest.fixture
def operands(random):
    return [
        random.standard_normal(shape, np.float32) for shape in [(2, 8, 6, 7), (4, 8, 3, 3), (4,)]
    ]


def test_cupy_arrays_stay_on_their_gpu_and_keep_their_order(operands):
    expected = nc.reference.conv2d(*operands)
    x, weight, bias = map(cupy.asarray, operands)
    for arranged, channel_stride in ((x, 4 * 4 * 5), (nc.channels_last(x), 4)):
        y = nc.conv2d(arranged, weight, bias)
        assert isinstance(y, cupy.ndarray)
        assert (y.device.id, y.strides[1]) == (x.device.id, channel_stride)
        assert_close(y.get(), expected)
    assert nc.explain(nc.conv2d, x, weight).device == "cuda:0"


def test_views_and_short_forms(operands):
    x, weight, _ = map(cupy.asarray, operands)
    for view in (np.s_[1], np.s_[:, :, ::-1, 1:], np.s_[:0]):
        assert_close(
            nc.conv2d(x[view], weight).get(), nc.reference.conv2d(operands[0][view], operands[1])
        )
    assert_close(nc.global_avg_pool2d(x[0]).get(), operands[0][0].mean((1, 2)))
    # Dense and channels-last, but four bytes off the boundary that wide loads need.
    flat = cupy.asarray(np.arange(1 + 9 * 8, dtype=np.float32))[1:]
    shifted = cupy.ndarray((1, 8, 3, 3), np.float32, flat.data, (288, 4, 96, 32))
    y = nc.conv2d(shifted, weight, algorithm="gemm")
    assert_close(y.get(), nc.reference.conv2d(shifted.get(), operands[1]))


def test_out_and_indices(operands):
    x = cupy.asarray(operands[0])
    expected, where = nc.reference.max_pool2d(operands[0], 2, return_indices=True)
    for out in (cupy.empty(expected.shape, "f4"), cupy.empty((*expected.shape, 2), "f4")[..., 1]):
        y, indices = nc.max_pool2d(x, 2, return_indices=True, out=out)
        assert y is out
        assert_close(out.get(), expected)
    dx = nc.max_pool2d_backward(y, x, 2, indices=indices)
    assert_close(
        dx.get(), nc.reference.max_pool2d_backward(expected, operands[0], 2, indices=where)
    )
    with pytest.raises(ValueError, match="out shares memory"):
        nc.max_pool2d(x, 2, out=x[:, :, 1:4, :3])


def test_a_mix_of_devices_raises(operands):
    x, weight = cupy.asarray(operands[0]), operands[1]
    with pytest.raises(ValueError, match="on one device, got cuda:0, cpu"):
        nc.conv2d(x, weight)
    with pytest.raises(ValueError, match="device is 'cpu', but the arrays are on cuda:0"):
        nc.max_pool2d(x, 2, device="cpu")


def test_the_current_stream_and_the_arrays_gpu_are_used(operands):
    last = cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(last):
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream:
            y = nc.conv2d(*map(cupy.asarray, operands))
            assert_close(y.get(), nc.reference.conv2d(*operands))
    if hasattr(cupy, "pretended"):
        assert cupy.pretended.launches[-1] == (last, stream.ptr)
    assert nc.max_pool2d(y[:, :, ::-1], 2).device.id == last
    assert cupy.cuda.runtime.getDevice() == 0


def test_a_model_trains_on_the_last_gpu_as_on_the_cpu(tmp_path):
    last = f"cuda:{cupy.cuda.runtime.getDeviceCount() - 1}"
    model, on_cpu = every_layer().to(last), every_layer()
    assert train_briefly(model) == pytest.approx(train_briefly(on_cpu), rel=1e-4)
    assert all(isinstance(each, cupy.ndarray) for each in model.stored_arrays().values())

    x = np.random.default_rng(0).random((2, 2, 12, 12), np.float32)
    np.testing.assert_allclose(model.freeze()(x).get(), model(x).get(), atol=1e-4)
    nc.nn.save(model, tmp_path / "weights.safetensors")
    for other in (on_cpu, every_layer().to("cuda")):
        nc.nn.load(other, tmp_path / "weights.safetensors")
        np.testing.assert_allclose(nc.core.arrays.to_host(other(x)), model(x).get(), atol=1e-4)
    assert nc.profile(model, x, measure=False, check=True).to_dict()["total"]["error"] < 1e-5
    assert type(model.to("cpu")(x)) is np.ndarray


@pytest.mark.parametrize("stray", [0, -1, 99])
def test_a_stray_index_on_the_gpu_makes_its_window_nan(stray):
    dy, x = (cupy.asarray(np.ones(length, np.float32)) for length in (3, 6))
    dx = nc.max_pool1d_backward(dy, x, 2, indices=cupy.asarray(np.array([1, stray, 4])))
    np.testing.assert_array_equal(dx.get(), [0, 1, np.nan, np.nan, 1, 0])


def test_a_stray_label_on_the_gpu_makes_the_loss_nan():
    logits = cupy.asarray(np.zeros((2, 3), np.float32))
    assert np.isnan(float(nc.nn.cross_entropy(logits, cupy.asarray(np.array([0, 3])))[0]))


@contextmanager
def without_the_host(step):
    """Give `step` to run. A real GPU replays it from a graph; a pretended one counts transfers."""
    if hasattr(cupy, "pretended"):
        before = cupy.pretended.transfers
        yield step
        assert cupy.pretended.transfers == before
        return
    # The graph goes on using the memory that the step frees, so that has a pool of its own.
    stream, pool = cupy.cuda.Stream(non_blocking=True), cupy.cuda.MemoryPool()
    cupy.cuda.Device().synchronize()
    with stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        step()
        graph = stream.end_capture()
    yield lambda: graph.launch(cupy.cuda.get_current_stream())
    cupy.cuda.Device().synchronize()  # before the pool is freed


def assert_same_state(model, on_cpu, tolerance):
    for key, array in model.state_dict().items():
        np.testing.assert_allclose(array, on_cpu.state_dict()[key], atol=tolerance, err_msg=key)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_a_warm_training_step_needs_no_host(name):
    def stepper(model, x, labels):
        optimizer = getattr(nc.nn, name)(
            model.parameters(), **{"momentum": 0.9} if name == "SGD" else {}
        )

        def step():
            logits, saved = model.forward(x)
            optimizer.zero_grad()
            model.backward(saved, nc.nn.cross_entropy(logits, labels)[1], needs_input=False)
            optimizer.step()

        step()
        return step, optimizer

    batch = np.random.default_rng(0).random((2, 2, 12, 12), np.float32), np.array([0, 2])
    model, on_cpu = every_layer().to("cuda"), every_layer()
    step, optimizer = stepper(model, *map(cupy.asarray, batch))
    cpu_step, cpu_optimizer = stepper(on_cpu, *batch)
    with without_the_host(step) as replay:
        for rate in (1e-3, 5e-3):
            optimizer.lr = cpu_optimizer.lr = rate
            replay()
            cpu_step()
    assert_same_state(model, on_cpu, 5e-4)


def test_edits_on_the_gpu_do_not_reach_a_gradient(operands):
    model = nc.nn.Sequential(nc.nn.Conv2d(8, 4, 3, seed=0), nc.nn.ReLU())
    y, saved = model.forward(operands[0])
    expected = model.backward(saved, y - 1), model[0].weight.grad
    model[0].weight.grad = None
    x = to_gpu(nc.channels_last(operands[0]))
    y, saved = model.to("cuda").forward(x)
    y -= 1
    x[...] = model[0].weight.data[...] = 0
    assert_close(model.backward(saved, y).get(), expected[0])
    assert_close(model[0].weight.grad.get(), expected[1])


def test_layers_that_take_turns_need_no_host():
    class Shift(nc.nn.Layer):
        def __init__(self):
            self.shift = nc.nn.Parameter(np.ones(3, np.float32))

        def forward(self, x):
            return x + self.shift.data, None

        def backward(self, saved, dy, needs_input=True):
            self.shift.grad += dy

    def stepper(model, x):
        optimizer = nc.nn.Adam(model.parameters(), 0.1, weight_decay=0.1)

        def step(layers=(model[0], model[1])):
            for layer in layers:
                optimizer.zero_grad()
                layer.backward(None, layer.forward(x)[0])
                optimizer.step()

        step()
        return step

    model, on_cpu = (nc.nn.Sequential(Shift(), Shift(), Shift()) for _ in range(2))
    x = np.float32([1, -2, 3])
    step, cpu_step = stepper(model.to("cuda"), cupy.asarray(x)), stepper(on_cpu, x)
    with without_the_host(step) as replay:
        for _ in range(2):
            replay()
            cpu_step()
    assert_same_state(model, on_cpu, 1e-5)
    assert (model[2].shift.data.get() == 1).all()
