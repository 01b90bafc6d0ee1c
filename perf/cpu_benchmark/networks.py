"""Whole networks: a training step beside PyTorch, and inference beside it and ONNX Runtime."""

import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch
from common import steps
from common.cases import Network
from common.mirror import mirror
from common.timing import best_times

import numbaconv as nc
from numbaconv import nn
from numbaconv.profiling.checking import relative_error

TOLERANCE = 1e-4  # rounding errors pass through up to fifty layers
SGD = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 1e-4}


def measure(case: Network) -> Iterator[dict[str, Any]]:
    entry = nc.models.CATALOGUE[case.name]
    model, random = entry.build(), np.random.default_rng(0)
    shape = case.batch, entry.channels, entry.size, entry.size
    images = random.standard_normal(shape, np.float32)
    layers = nc.profile(model, images, measure=False).layers
    executed = sum(
        each.forward.executed_flops + case.trains * each.backward.executed_flops for each in layers
    )
    ours, peers = (_training if case.trains else _inference)(model, images)
    first = ours()
    errors = [relative_error(first, np.asarray(peer())) for peer in peers.values()]
    if max(errors) > TOLERANCE:
        raise ArithmeticError(f"{case}: the results differ by {max(errors):.1e}")
    seconds, *peer_seconds = best_times(ours, *peers.values())
    for peer, time, error in zip(peers, peer_seconds, errors, strict=True):
        yield {
            "network": case.name,
            "problem": f"batch {case.batch}",
            "dtype": "float32",
            "flops": executed,
            "bytes": sum(each.parameter_bytes for each in layers),
            "order": "channels-last",
            "pass": "training step" if case.trains else "inference",
            "peer": peer,
            "error": float(f"{error:.1e}"),
            "seconds": round(seconds, 8),
            "peer_seconds": round(time, 8),
        }


def _training(model: nn.Layer, images: np.ndarray) -> tuple[Callable, dict[str, Callable]]:
    x, labels = nc.channels_last(images), np.arange(len(images)) % 10
    module = mirror(model).to(memory_format=torch.channels_last)
    optimizer = nn.SGD(model.parameters(), **SGD)
    peer_optimizer = torch.optim.SGD(module.parameters(), **SGD, fused=True)
    peer = partial(steps.peer, module, peer_optimizer, *map(torch.from_numpy, (x, labels)))
    return partial(steps.ours, model, optimizer, x, labels), {"PyTorch": peer}


def _inference(model: nn.Layer, images: np.ndarray) -> tuple[Callable, dict[str, Callable]]:
    """Every side folds batch norm beforehand. ONNX Runtime takes only C-contiguous images."""
    frozen, module, exported = model.freeze(), mirror(model).eval(), io.BytesIO()
    x = torch.from_numpy(nc.channels_last(images))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # TorchScript is deprecated
        torch.onnx.export(module, (x.contiguous(),), exported, input_names=["x"], dynamo=False)
        traced = torch.jit.freeze(torch.jit.trace(module.to(memory_format=torch.channels_last), x))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin while it runs, as by default, but then leave the cores to the other sides.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(exported.getvalue(), options)
    return lambda: frozen(images), {
        "PyTorch": torch.inference_mode()(lambda: traced(x)),
        "ONNX Runtime": lambda: session.run(None, {"x": images})[0],
    }
