"""Random small programs against eager PyTorch: by results, gradients and strides.

By default this is a short, seeded run. `--fuzz-seconds 600` goes on, with more seeds.
"""

import copy
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from numbaconv.functional import repeats  # noqa: E402
from numbaconv.torch import accelerate, calls  # noqa: E402
from tests.guards import Guards  # noqa: E402
from tests.helpers import seeds  # noqa: E402
from tests.torch.programs import Generator, Tagged  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.* is deprecated",
    "ignore:numbaconv found no convolution",
    "ignore:The .grad attribute of a Tensor that is not a leaf",
)
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def outcome(run, model, x, case, autocast):
    """The result, then any gradients, then the statistics."""
    model.zero_grad()
    leaf = x.detach().requires_grad_(case.learns)
    given = leaf.as_subclass(Tagged) if case.is_tagged else leaf
    with torch.set_grad_enabled(case.learns), torch.autocast("cpu", autocast, autocast is not None):
        y = run(given)
    assert type(y) is type(given) or run is not model  # Dynamo itself can drop a subclass
    y = y.as_subclass(torch.Tensor)
    if not case.learns:
        return [y]
    y.backward(torch.arange(y.numel()).reshape(y.shape).sin().to(y.dtype))
    gradients = [each.grad for each in (leaf, *model.parameters())]
    return [y.detach(), *gradients, *map(torch.clone, model.buffers())]


def assert_agree(ours, eager, precise, case):
    """Ours must be about as near to a float64 run as eager PyTorch is."""
    largest = max(each.double().norm() for each in precise)
    for number, (found, expected, right) in enumerate(zip(ours, eager, precise, strict=True)):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), f"type of #{number}"
        assert found.squeeze().stride() == expected.squeeze().stride(), f"strides of #{number}"
        error, usual = ((each.double() - right).norm() for each in (found, expected))
        size = max(right.double().norm(), largest / 10 * (number > 0))  # a gradient may cancel
        assert error <= 10 * usual + TOLERANCES[case.autocast or case.dtype] * size, (
            f"values of #{number}"
        )


def check(seed, prepare, weights_change=True):
    """Whether eager PyTorch could run this program at all."""
    case = Generator(seed).case()
    models = [copy.deepcopy(case.model) for _ in range(3)]
    own, eager, precise = models[0], models[1], models[2].double()
    torch.compiler.reset()
    run = prepare(own)
    for shape in [case.shapes[0]] * 3 + [case.shapes[1]] * 3 + [case.shapes[0]]:
        state, twins = torch.get_rng_state(), []
        for _ in models:  # a program may write to its input
            torch.set_rng_state(state)
            twins.append(case.input(shape))
        try:
            expected = outcome(eager, eager, twins[0], case, case.autocast)
            right = outcome(precise, precise, twins[1].double(), case, None)
        except (RuntimeError, ValueError):
            return False
        try:
            assert_agree(outcome(run, own, twins[2], case, case.autocast), expected, right, case)
        except Exception as error:
            error.add_note(f"seed {seed}, on {shape}: {case}")
            raise
        for model in models if weights_change else ():
            for parameter in model.parameters():
                parameter.data.mul_(-1)
    return True


@pytest.fixture
def guards(monkeypatch):
    """Replayed calls write their results between guard bytes too."""
    guards = Guards()
    guards.install(monkeypatch)

    def allocator(like):
        layout, dtype, size = (like.shape, like.stride()), like.dtype, like.nbytes

        def allocate():
            storage = torch.from_numpy(guards.memory(size, [(0, size)])).untyped_storage()
            return torch.empty(0, dtype=dtype).set_(storage, 0, *layout)

        return allocate

    monkeypatch.setattr(calls, "_allocator", allocator)
    repeats.shared.cache_clear()
    yield guards
    repeats.shared.cache_clear()


def check_all(numbers, guards, prepare, pytorchs_own=None, weights_change=True):
    """A program does not count if it fails in the same way under `pytorchs_own` compiler."""
    have_run = []
    for seed in numbers:
        try:
            have_run.append(check(seed, prepare, weights_change))
        except Exception as error:
            if not (pytorchs_own and fails_alike(error, seed, pytorchs_own, weights_change)):
                raise
            print(f"seed {seed} fails without numbaconv too: {str(error).splitlines()[0]}")
            have_run.append(False)
        guards.memory(0, [])  # a program may have been refused, or left to PyTorch
        guards.check()
    print(sum(have_run), "programs")
    assert sum(have_run) >= len(have_run) / 2


def fails_alike(error, *arguments):
    try:
        check(*arguments)
    except Exception as other:
        return type(other) is type(error) and str(other)[:12] == str(error)[:12]
    return False


backend = partial(torch.compile, backend="numbaconv")


def test_accelerated(request, guards, always_on_kernels):
    check_all(seeds(request, range(100)), guards, accelerate)


def test_accelerated_with_calls_left_to_pytorch(request, guards):
    check_all(seeds(request, range(100, 130)), guards, accelerate)


def test_compiled_without_inductor(request, guards, no_inductor):
    check_all(seeds(request, range(12)), guards, backend, torch.compile)


def test_compiled(request, guards, inductor):
    check_all(seeds(request, range(20, 24)), guards, backend, torch.compile)


def test_frozen(request, guards, inductor):
    numbers = (seed for seed in seeds(request, range(30, 36)) if not Generator(seed).learns)
    check_all(numbers, guards, partial(backend, options={"freezing": True}), torch.compile, False)
