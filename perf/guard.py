"""Time Winograd on a trained network's own data, and on data that it must mostly compute again."""

from collections.abc import Callable
from statistics import geometric_mean

import numpy as np
import skimage.data
import skimage.transform
import torch
from common.cases import RESNET18_3X3, SIMPLE_CNN, VGG16, Conv
from common.mirror import mirror
from common.report import table
from common.timing import best_times

import numbaconv as nc

PHOTOS = "astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "hubble_deep_field"
PASSES = "Forward", "Input gradient", "Weight gradient"
random = np.random.default_rng(0)


def calls(x: np.ndarray, weight: np.ndarray, dy: np.ndarray, algorithm: str) -> list[Callable]:
    x, weight, dy = (nc.channels_last(np.float32(array)) for array in (x, weight, dy))
    options = {"padding": 1, "algorithm": algorithm}
    return [
        lambda: nc.conv2d(x, weight, **options),
        lambda: nc.conv2d_backward(dy, x, weight, needs=["input"], **options),
        lambda: nc.conv2d_backward(dy, x, weight, needs=["weight"], **options),
    ]


def ratios(firsts: list[Callable], seconds: list[Callable]) -> list[float]:
    return [np.divide(*best_times(*pair)) for pair in zip(firsts, seconds, strict=True)]


def real_operands(is_training: bool) -> list[list[np.ndarray]]:
    """`x`, the weight and `dy` of each 3x3 layer of stride 1 in a pretrained ResNet-18."""
    model, layers = mirror(nc.models.resnet18(pretrained=True)).train(is_training), []

    def keep(conv: torch.nn.Conv2d, inputs: tuple, y: torch.Tensor) -> None:
        layers.append(own := [each.detach().numpy().copy() for each in (inputs[0], conv.weight)])
        y.register_hook(lambda dy: own.append(dy.numpy().copy()))

    for conv in model.modules():
        if isinstance(conv, torch.nn.Conv2d) and (*conv.kernel_size, *conv.stride) == (3, 3, 1, 1):
            conv.register_forward_hook(keep)
    photos = [
        skimage.transform.resize(getattr(skimage.data, name)(), (224, 224)) for name in PHOTOS
    ]
    x = (torch.tensor(np.float32(photos)).permute(0, 3, 1, 2) - 0.45) / 0.225
    x = torch.cat([x, x.flip(3)])
    torch.nn.functional.cross_entropy(model(x), torch.arange(len(x))).backward()
    return layers


def real_over_random(is_training: bool) -> list[str]:
    rows = []
    for operands in real_operands(is_training):
        noise = (random.standard_normal(array.shape) for array in operands)
        rows.append(ratios(calls(*operands, "auto"), calls(*noise, "auto")))
    return [f"{geometric_mean(each):.2f} ({max(each):.2f})" for each in zip(*rows, strict=True)]


def with_marks(mark: float) -> Callable[[tuple], np.ndarray]:
    def make(shape: tuple) -> np.ndarray:
        array = random.standard_normal(shape)
        array[..., ::4, ::4] = mark
        return array

    return make


def auto_over_gemm(activations: Callable, weights: Callable, cases: list[Conv]) -> list[str]:
    rows = []
    for case in cases:
        y_shape = (case.x_shape[0], case.out_channels, *case.x_shape[2:])
        operands = activations(case.x_shape), weights(case.weight_shape), activations(y_shape)
        rows.append(ratios(calls(*operands, "auto"), calls(*operands, "gemm")))
    return [f"{geometric_mean(each):.2f} ({max(each):.2f})" for each in zip(*rows, strict=True)]


def main() -> None:
    modes = {"Batch statistics": True, "Running statistics": False}
    rows = [[name, *real_over_random(is_training)] for name, is_training in modes.items()]
    print(table(["Real over random", *PASSES], rows), end="\n\n")

    def sparse(shape: tuple) -> np.ndarray:
        return random.random(shape) * (random.random(shape) < 0.02)

    def integers(shape: tuple) -> np.ndarray:
        return random.integers(-3, 4, shape)

    kinds = {
        "A NaN in every tile": (with_marks(np.nan), random.standard_normal),
        "-1e9 in every tile": (with_marks(-1e9), random.standard_normal),
        "2% of all values not zero": (sparse, sparse),
        "Integers": (integers, integers),
    }
    cases = [*SIMPLE_CNN[1::2], *VGG16[4::4], *RESNET18_3X3]
    cases += [case._replace(x_shape=(1, *case.x_shape[1:])) for case in RESNET18_3X3]
    rows = [[name, *auto_over_gemm(*makers, cases)] for name, makers in kinds.items()]
    print(table(["`auto` over `gemm`", *PASSES], rows))


if __name__ == "__main__":
    main()
