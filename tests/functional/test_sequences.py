"""Random sequences of calls, each unlike the last in one thing. None may depend on those before.

By default this is a short, seeded run. `--fuzz-seconds 600` goes on, with more seeds.
"""

import random as python_random

import numba
import numpy as np
import pytest

import numbaconv as nc
from numbaconv.cpu.runtime.replay import Program
from numbaconv.functional import repeats
from tests.guards import Guards
from tests.helpers import every_layer, seeds

STEPS = 40


class Pair(tuple):
    def __new__(cls, *sizes):
        return super().__new__(cls, sizes)


def unaligned(x):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def read_only(x):
    x.flags.writeable = False
    return x


def with_mark(x, value):
    x.flat[x.size // 2 :: 997] = value
    return x


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels-last": lambda x: nc.channels_last(x) if x.ndim > 2 else x,
    "transposed": lambda x: x.mT.copy().mT,
    "strided": lambda x: x.repeat(2, -1)[..., ::2],
    "reversed": lambda x: x[..., ::-1],
    "broadcast": lambda x: np.broadcast_to(x[..., :1], x.shape),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "unaligned": unaligned,
    "read-only": read_only,
}
VALUES = {
    "signed": lambda x: x,
    "sparse": lambda x: x * (x > 1),
    "integer": lambda x: (4 * x).round(),
    "badly scaled": lambda x: x * 10 ** (4 * x.clip(-3, 3)),
    "NaN": lambda x: with_mark(x, np.nan),
    "infinite": lambda x: with_mark(x, np.inf),
}
FORMS = {
    "int": lambda size, rank: size,
    "tuple": lambda size, rank: (size,) * rank,
    "list": lambda size, rank: [size] * rank,
    "array": lambda size, rank: np.full(rank, size),
    "subclass": lambda size, rank: Pair(*[size] * rank),
    "NumPy's int": lambda size, rank: np.int64(size),
    "bool or float": lambda size, rank: True if size == 1 else float(size),
}
POOLS = [f"{scope}{kind}_pool" for scope in ("", "adaptive_", "global_") for kind in ("max", "avg")]
DENSE = ["contiguous", "channels-last"] * 4
CHOICES = {
    "kind": ["conv"] * 4 + ["conv_transpose", "frozen"] * 2 + POOLS,
    "is_backward": [False, True],
    "rank": [1, 2, 2, 2, 3],  # the same array is a batch for one rank, and unbatched for the next
    "shape": [
        (2, 2, 12, 12),
        (1, 2, 12, 12),
        (2, 8, 12, 12),
        (8, 8, 8),
        (2, 20, 9, 14),
        (3, 8, 1, 1),
    ],
    "dtype": ["float32"] * 3 + ["float64"],
    "x_layout": [*DENSE, *LAYOUTS],
    "other_layout": [*DENSE, *LAYOUTS],
    "x_values": [*VALUES],
    "other_values": [*VALUES],
    "form": ["int", "tuple"] * 3 + [*FORMS],
    "size": [1, 2, 3, 3],
    "stride": [1, 1, 2],
    "padding": [0, 1, "same", "causal"],
    "mode": ["zeros", "zeros", "reflect", "circular"],
    "filters": [2, 8, 20],
    "bias": ["none", "array", "list"],
    "needs": [("input", "weight", "bias"), ("input",), ["weight"], ("bias",)],
    "flag": [False, True],  # `ceil_mode` or `return_indices`
    "algorithm": ["auto"] * 4 + ["direct", "winograd"],
    "has_out": [False] * 3 + [True],
    "threads": [1, numba.config.NUMBA_NUM_THREADS],
}


def sequence(seed):
    choose = python_random.Random(seed).choice
    case = {name: choose(options) for name, options in CHOICES.items()}
    for _ in range(STEPS):
        name = choose([*CHOICES])
        case = case | {name: choose(CHOICES[name])}
        yield from [case] * 3


def run(case, random, frozen):
    def noise(shape, role):
        values = VALUES[case[f"{role}_values"]](random.standard_normal(shape))
        return LAYOUTS[case[f"{role}_layout"]](values.astype(case["dtype"]))

    numba.set_num_threads(case["threads"])
    kind, rank, x = case["kind"], case["rank"], noise(case["shape"], "x")
    if kind == "frozen":
        return frozen()(x)
    size, stride = (FORMS[case["form"]](case[name], rank) for name in ("size", "stride"))
    options, only_forward, only_backward, operands = {}, {}, {}, [x]
    if kind.startswith("conv"):
        channels = case["filters"], x.shape[max(-rank - 1, -x.ndim)]
        channels = channels if kind == "conv" else channels[::-1]
        operands.append(noise((*channels, *[case["size"]] * rank), "other"))
        options = {"stride": stride, "padding": case["padding"], "padding_mode": case["mode"]}
        bias = random.standard_normal(case["filters"]).astype(case["dtype"])
        only_forward["bias"] = {"none": None, "array": bias, "list": [1] * len(bias)}[case["bias"]]
        only_backward["needs"] = case["needs"]
    elif kind.startswith("adaptive"):
        options = {"output_size": size}
    elif not kind.startswith("global"):
        options = {"kernel_size": size, "stride": stride, "ceil_mode": case["flag"]}
    if kind in ("max_pool", "adaptive_max_pool"):
        only_forward["return_indices"] = case["flag"]

    name = f"{kind}{rank}d"
    y = getattr(nc.reference, name)(*operands, **options)
    options["algorithm"] = case["algorithm"]
    if case["is_backward"]:
        dy = noise(y.shape, "other")
        return getattr(nc, f"{name}_backward")(dy, *operands, **options, **only_backward)
    out = np.zeros(y.shape, case["dtype"]) if case["has_out"] else None
    return getattr(nc, name)(*operands, **options, **only_forward, out=out)


def outcome(case, random, frozen):
    """All that a caller can see of the results, or the error."""
    try:
        with np.errstate(all="ignore"):
            results = run(case, random, frozen)
    except (ValueError, TypeError) as error:
        return repr(error)
    results = results if isinstance(results, tuple) else [results]
    return [y is None or (y.shape, y.strides, y.dtype, y.tobytes()) for y in results]


@pytest.fixture
def threads_restored():
    before = numba.get_num_threads()
    yield
    numba.set_num_threads(before)


@pytest.mark.parametrize("shares_arena", [False, True], ids=["apart", "shared arena"])
def test_each_call_is_as_it_would_be_alone(shares_arena, request, monkeypatch, threads_restored):
    model, guards, replays = every_layer(), Guards(), []
    guards.install(monkeypatch, shares_arena)
    replay = Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *given: replays.append(1) or replay(*given))

    def outcomes(seed, setting, frozen):
        monkeypatch.setenv("NUMBACONV_REPLAY", setting)
        repeats.shared.cache_clear()
        random = np.random.default_rng(seed)
        return [outcome(case, random, frozen) for case in sequence(seed)]

    for seed in seeds(request, range(shares_arena, 24, 2)):
        kept = model.freeze()
        before = len(replays)
        alone = outcomes(seed, "0", model.freeze)
        assert len(replays) == before
        in_turn = outcomes(seed, "1", lambda kept=kept: kept)
        for case, found, expected in zip(sequence(seed), in_turn, alone, strict=True):
            assert found == expected, f"seed {seed}: {case}"
        guards.memory(0, [])  # every call of a sequence may have been refused
        guards.check()
    repeats.shared.cache_clear()
    assert len(replays) > 100
