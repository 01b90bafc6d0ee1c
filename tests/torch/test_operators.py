"""The operators of `numbaconv.torch` under PyTorch's own checks, its compiler and its processes."""

import copy
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple

import pytest

torch = pytest.importorskip("torch")

import numba  # noqa: E402
from torch import distributed, nn  # noqa: E402

from numbaconv import dispatch  # noqa: E402
from numbaconv.cpu.runtime.threads import thread_count  # noqa: E402
from numbaconv.functional.call import Step  # noqa: E402
from numbaconv.torch import accelerate  # noqa: E402
from numbaconv.torch.tensors import _pytorchs_stream  # noqa: E402
from tests.helpers import TBB, interrupted_everywhere, needs_tbb, run_python  # noqa: E402
from tests.torch.helpers import assert_close, network, ours_and_theirs, outcome  # noqa: E402

pytestmark = pytest.mark.usefixtures("always_on_kernels")
operators = torch.ops.numbaconv
X = (1, 2, 4, 3)
CALLS = {
    "conv": ([X, (3, 2, 2, 2), (3,)], [[2, 1], [1, 0, 1, 2], [1], 1, "reflect"]),
    "conv_transpose": ([X, (2, 3, 2, 2), (3,)], [[2], [1], [1, 0], 1, [1], "zeros"]),
    "max_pool": ([X], [[3, 2], [2], [1, 0], [1], True, True]),
    "avg_pool": ([X], [[2], [2, 1], [1], True, False, None]),
    "adaptive_max_pool": ([X], [[3, 2], False]),
    "adaptive_avg_pool": ([X], [[2]]),
}
each_operator = pytest.mark.parametrize("name", CALLS)


def leaves(shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def values(name, *tensors):
    results = getattr(operators, name)(*tensors, *CALLS[name][1])
    return results[0] if "max" in name else results


@each_operator
def test_first_and_second_derivatives(name):
    tensors = leaves(CALLS[name][0])
    assert torch.autograd.gradcheck(lambda *given: values(name, *given), tensors)
    assert torch.autograd.gradgradcheck(lambda *given: values(name, *given), tensors)


@each_operator
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # from inside `opcheck`, in PyTorch 2.16
def test_opcheck(name):
    shapes, options = CALLS[name]
    x, *rest = leaves(shapes)
    x = x.detach().to(memory_format=torch.channels_last).requires_grad_()
    torch.library.opcheck(getattr(operators, name), (x, *rest, *options))
    (dy,) = leaves([values(name, x, *rest).shape])
    middle = [rest[0], [True, True, name == "conv"]] if rest else []
    options = options[:-1] if "max" in name else options
    torch.library.opcheck(getattr(operators, f"{name}_backward"), (dy, x, *middle, *options))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # from inside `jvp`
def test_what_an_operator_refuses():
    x = torch.ones(X)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: values("avg_pool", x), (x,), (x,))
    with pytest.raises(ValueError, match="1 to 3 spatial axes"):
        values("avg_pool", x[0, 0])
    with pytest.raises(TypeError, match="takes floats"):
        values("avg_pool", x.long())
    with pytest.raises(ValueError, match="stride must be between 1 and"):
        operators.avg_pool(x, [2], [0], [0], False, True, None)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_kernels_read_and_write_the_tensors_themselves(order, monkeypatch):
    addresses, run = set(), Step._run

    def watched(step):
        results = run(step)
        assert step.is_dense
        addresses.update(array.ctypes.data for array in [*step.operands, *results])
        return results

    monkeypatch.setattr(Step, "_run", watched)
    conv = accelerate(nn.Conv2d(4, 6, 3, bias=False)).to(memory_format=order)
    x = torch.randn(2, 4, 9, 8).to(memory_format=order).requires_grad_()
    dy = torch.ones_like(y := conv(x))
    y.backward(dy)
    tensors = x, conv.weight, y, dy, x.grad, conv.weight.grad
    assert addresses == {tensor.data_ptr() for tensor in tensors}


def test_compiled_as_one_graph_for_any_size():
    torch.manual_seed(0)
    ours, theirs = ours_and_theirs(network())
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    outcome(compiled, torch.randn(2, 4, 9, 8))
    x = torch.randn(3, 4, 10, 13)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(outcome(compiled, x), outcome(theirs, x))


def test_kernels_follow_pytorchs_thread_count_and_leave_both_counts(monkeypatch):
    if thread_count() < 2:
        pytest.skip("Numba has one thread")
    asked, choose = [], dispatch._choose
    monkeypatch.setattr(
        dispatch, "_choose", lambda *given: asked.append(given[-1]) or choose(*given)
    )
    pool, before = accelerate(nn.MaxPool2d(2)), (torch.get_num_threads(), thread_count())
    try:
        for threads in 1, 2:
            torch.set_num_threads(threads)
            pool(torch.randn(2, 4, 9, 8))
            assert (torch.get_num_threads(), numba.get_num_threads()) == (threads, before[1])
    finally:
        torch.set_num_threads(before[0])
    assert asked == [1, 2]


def test_an_interrupt_leaves_the_thread_count(monkeypatch):
    if (before := thread_count()) < 2:
        pytest.skip("Numba has one thread")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    x = torch.ones(X)
    values("avg_pool", x)
    assert {thread_count() for _ in interrupted_everywhere(lambda: values("avg_pool", x))} == {
        before
    }


class PretendedStream(NamedTuple):
    cuda_stream: int

    def __cuda_stream__(self):
        return 0, self.cuda_stream


@pytest.mark.parametrize(("pytorchs", "cupys"), [(0, 1), (0xABC0, 0xABC0)])
def test_cupy_gets_pytorchs_stream_though_its_own_default_is_per_thread(
    pytorchs, cupys, monkeypatch
):
    """Both libraries' streams are pretended. PyTorch's `__dlpack__` is the real one."""
    gpu, entered = torch.device("cuda", 0), []

    @contextmanager
    def from_external(foreign):
        entered.append(foreign.__cuda_stream__()[1] or 2)  # for CuPy, 0 now means stream 2
        yield

    def ignore(_):
        return nullcontext()

    cuda = SimpleNamespace(
        Device=ignore, using_allocator=ignore, Stream=SimpleNamespace(from_external=from_external)
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr("numbaconv.torch.tensors.find_device", ignore)
    monkeypatch.setattr(torch._C, "_to_dlpack", lambda *_, **__: "a capsule")
    for name, pretence in {
        "device": ignore,
        "current_device": lambda: 0,
        "current_stream": lambda *_: PretendedStream(pytorchs),
        "default_stream": lambda: PretendedStream(0),
        "ExternalStream": PretendedStream,
    }.items():
        monkeypatch.setattr(torch.cuda, name, pretence)
    tensor = SimpleNamespace(device=gpu, layout=torch.strided, requires_grad=False, is_conj=bool)
    with _pytorchs_stream(gpu):
        assert torch.Tensor.__dlpack__(tensor, stream=entered[0]) == "a capsule"
    assert entered == [cupys]


WHO_WORKS = """
from collections import Counter
from pathlib import Path
import numba, torch
from numbaconv.torch import accelerate

def ticks():
    stats = {task.name: (task / "stat").read_text() for task in Path("/proc/self/task").iterdir()}
    return Counter({name: int(text.rpartition(")")[2].split()[11]) for name, text in stats.items()})

def busy_threads(work):
    work(), work()
    before = ticks()
    while (used := ticks() - before).total() < 60:
        work()
    return {name for name, count in used.items() if count > 5}

torch.set_grad_enabled(False)
conv, x = torch.nn.Conv2d(64, 64, 1), torch.randn(16, 64, 64, 64)
pytorchs = busy_threads(lambda: conv(x))
accelerate(conv)
print(len(pytorchs), busy_threads(lambda: conv(x)) == pytorchs, numba.threading_layer())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, the kernels use Numba's threads")
@pytest.mark.parametrize("layer", ["workqueue", pytest.param("tbb", marks=needs_tbb)])
def test_kernels_run_on_pytorchs_threads_whatever_numbas_layer(layer):
    if torch.get_num_threads() < 2:
        pytest.skip("there is one core")
    counts = dict.fromkeys(("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), 2)
    counts["OMP_WAIT_POLICY"] = "passive"
    settings = (
        {"LD_LIBRARY_PATH": TBB.parent} if layer == "tbb" else {"NUMBA_THREADING_LAYER": layer}
    )
    assert run_python(WHO_WORKS, **counts, **settings) == f"2 True {layer}"


@pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes)")
def test_forked_loader_workers():
    torch.manual_seed(0)
    ours, theirs = ours_and_theirs(network().requires_grad_(False))
    images = torch.randn(16, 4, 64, 64)
    ours(images)  # the parent's threads are running before it forks
    loader = torch.utils.data.DataLoader(
        images,
        batch_size=8,
        num_workers=2,
        collate_fn=lambda batch: ours(torch.stack(batch)),
        multiprocessing_context="fork",
        timeout=120,
    )
    assert_close(torch.cat([*loader]), theirs(images))


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def train_on_half(rank, model, x, folder):
    torch.set_num_threads(1)
    model = copy.deepcopy(model)  # it arrives in shared memory
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    train(nn.parallel.DistributedDataParallel(model), x.chunk(2)[rank])
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback")
def test_two_processes_train_as_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.manual_seed(0)
    model, x = accelerate(network()), torch.randn(4, 4, 9, 8)
    train(alone := copy.deepcopy(model), x)
    torch.multiprocessing.spawn(train_on_half, (model, x, tmp_path), nprocs=2)
    for rank in 0, 1:
        assert_close(torch.load(tmp_path / f"{rank}.pt"), alone.state_dict())
