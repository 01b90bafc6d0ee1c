"""How many multiply-adds the emulator executes in a second. This says nothing about a GPU."""

from functools import partial

import numpy as np
from common.cases import SIMPLE_CNN, Conv
from common.report import table
from common.timing import seconds
from common.trials import facts, function_of, operands

CASES = [
    *((layer._replace(x_shape=(1, *layer.x_shape[1:])), "gemm") for layer in SIMPLE_CNN),
    (Conv("batch", (8, 64, 16, 16), 128), "gemm"),
    (Conv("image", (1, 3, 128, 128), 4, 5), "tiled"),
    (Conv("depthwise", (2, 64, 32, 32), 64, groups=64), "depthwise"),
    (Conv("batch", (1, 32, 32, 32), 32), "direct"),
]


def row(case: Conv, algorithm: str) -> list[str]:
    arrays = operands(case, np.random.default_rng(0))
    run = partial(function_of(case), *arrays[1:], device="emulator", algorithm=algorithm)
    macs, best = arrays[0].size * arrays[2][0].size, min(seconds(run) for _ in range(4))
    return [facts(case, arrays)["problem"], algorithm, f"{macs / best / 1e6:.0f}"]


if __name__ == "__main__":
    print(
        table(
            ["Problem", "Algorithm", "Million multiply-adds a second"],
            [row(*each) for each in CASES],
        )
    )
