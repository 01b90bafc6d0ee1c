"""Beside the single kernels: networks, the cost of a launch, the tracer's counts and the tiles."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from shutil import which
from time import perf_counter
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
from common import steps
from common.cases import RESNET18_3X3, RESNET50, SIMPLE_CNN, Network
from common.mirror import mirror
from common.trials import arranged, operands, trials

import numbaconv as nc
from gpu_benchmark import nsight
from gpu_benchmark.hosts import Host
from numbaconv import dispatch, nn
from numbaconv.cuda.conv import gemm, tensor_core
from numbaconv.profiling.checking import relative_error

TOLERANCES = {"full": 1e-4, "tf32": 2e-2}
SWEPT = [*SIMPLE_CNN[1::2], *RESNET18_3X3, *RESNET50[1::6]]
WORTH_CHANGING = 1.05


def best(host: Host, run: Callable[[], object], waits_for_host: bool = False) -> float:
    runs = 5 if host.device == "cuda" else 1
    return min(host.seconds(run, waits_for_host).gpu for _ in range(runs))


def network(case: Network, host: Host) -> Iterator[dict[str, Any]]:
    """Ours as ordinary calls, and replayed from a CUDA graph. PyTorch's are ordinary calls."""
    entry = nc.models.CATALOGUE[case.name]
    shape = case.batch, entry.channels, *[min(entry.size, host.largest_image)] * 2
    images = np.random.default_rng(0).standard_normal(shape, np.float32)
    for precision, tolerance in TOLERANCES.items():
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = (
            precision == "tf32"
        )
        model = entry.build().set_precision(precision)
        total = nc.profile(model, shape, measure=False).to_dict()["total"]
        ours, peer = _sides(model, images, case.trains, host)
        error = relative_error(ours(), peer().cpu().numpy())
        if error > tolerance:
            raise ArithmeticError(f"{case}: the results differ by {error:.1e}")
        task = "training step" if case.trains else "inference"
        peer_seconds = best(host, peer, waits_for_host=True)
        for how, run in (("", ours), (", graph", host.capture(ours))):
            yield {
                "network": case.name,
                "problem": f"batch {case.batch}",
                "pass": f"{task}, {precision}{how}",
                "peer": "PyTorch",
                "dtype": "tf32" if precision == "tf32" else "float32",
                "order": "channels-last",
                "flops": total["flops"] + case.trains * total["backward_flops"],
                "bytes": total["parameter_bytes"],
                "seconds": best(host, run, waits_for_host=True),
                "peer_seconds": peer_seconds,
            }


def _sides(model: nn.Layer, images: np.ndarray, trains: bool, host: Host) -> tuple[Callable, ...]:
    module = mirror(model).to(host.peer_device, memory_format=torch.channels_last).train(trains)
    tensor = torch.from_numpy(images).to(host.peer_device, memory_format=torch.channels_last)
    x, labels = nc.channels_last(host.to_device(images)), np.arange(len(images)) % 10
    model.to(host.device)
    if not trains:
        return partial(model.freeze(), x), torch.inference_mode()(partial(module, tensor))
    targets, labels = torch.from_numpy(labels).to(host.peer_device), host.to_device(labels)
    optimizer = nn.SGD(model.parameters(), momentum=0.9)
    peer_optimizer = torch.optim.SGD(module.parameters(), momentum=0.9, fused=True)
    return (
        partial(steps.ours, model, optimizer, x, labels),
        partial(steps.peer, module, peer_optimizer, tensor, targets),
    )


def launch_cost(host: Host) -> list[str]:
    """The host's time for a warm call that gives the GPU next to nothing to do."""
    x, weight = (nc.channels_last(host.to_device(np.ones((8, 8, 3, 3), "f4"))) for _ in range(2))
    device = None if host.device == "cuda" else host.device  # as users call it: by the arrays
    calls = {
        "max_pool2d, one launch": partial(nc.max_pool2d, x, 2, device=device),
        "conv2d, two launches": partial(nc.conv2d, x, weight, device=device),
        "a frozen Conv2d, one launch": partial(nn.Conv2d(8, 8, 3).to(host.device).freeze(), x),
    }
    notes = []
    for name, call in calls.items():
        times = []
        for _ in range(200 if host.device == "cuda" else 2):
            start = perf_counter()
            call()
            times.append(perf_counter() - start)
        notes.append(f"Host time of {name}: {np.median(times) * 1e6:.0f} microseconds.")
    return notes


def traced_counts(host: Host) -> list[str]:
    if host.device != "cuda":
        return [nsight.comparison(None)]
    return [nsight.comparison(nsight.profiled()) if which("ncu") else "Nsight Compute is not here."]


def tile_sweep(host: Host) -> list[str]:
    """Time every tile, and name the rule wherever its choice was not the fastest."""
    ladders = (
        (gemm, "cuda/conv/gemm/__init__.py", gemm.FLOAT32_TILES, "float32"),
        (tensor_core, "cuda/conv/tensor_core/__init__.py", tensor_core.TILES, "float16"),
    )
    notes, tried = [], 0
    for (module, file, tiles, dtype), case in product(
        ladders, SWEPT if host.device == "cuda" else SWEPT[:1]
    ):
        case = host.resize(case)._replace(dtype=dtype)
        arrays = arranged(operands(case, host.random), "channels-last")
        for trial in trials(case, arrays, host.device):
            with _choosing(module, wraps=module.choose_tile) as rule:
                seconds = best(host, trial.ours)
            times = {}
            for tile in tiles:
                with _choosing(module, return_value=tile):
                    times[tile] = best(host, trial.ours)
            tried, fastest = tried + 1, min(times, key=times.get)
            if rule.called and seconds > WORTH_CHANGING * times[fastest]:
                given = rule.call_args.args
                notes.append(
                    f"Change `choose_tile` in {file}: for {given} it takes "
                    f"{module.choose_tile(*given)}, but {fastest} is "
                    f"{seconds / times[fastest]:.2f}x as fast ({case.x_shape}, {trial.pass_})."
                )
    return [
        f"The tile rules were within 5% of the best in {tried - len(notes)} of {tried}.",
        *notes,
    ]


@contextmanager
def _choosing(module: ModuleType, **behaviour: Any) -> Iterator[mock.Mock]:
    dispatch._choose.cache_clear()
    with mock.patch.object(module, "choose_tile", **behaviour) as rule:
        yield rule
    dispatch._choose.cache_clear()
