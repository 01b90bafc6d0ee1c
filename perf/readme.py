"""Write the README's table of speeds from the benchmark's results."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Annotated

import typer
from common.report import SLOW, Row, group_of, ratio, table

ROOT = Path(__file__).parents[1]
RUNS = {"AVX-512": "cpu.json", "AVX2": "cpu_avx2.json"}
FIGURES = re.compile(r"(?s)(?<=<!-- Written by perf/readme.py -->\n).*(?=<!-- End -->)")

INSIDE = [
    "PyTorch model (worst case)",
    "`accelerate`, against eager",
    "Backend, against Inductor or eager",
    "Both with freezing",
]
ENGINES = "ONNX Runtime", "OpenVINO", "ncnn"
INFERENCE = [
    "`load_onnx`, against the best of ONNX Runtime, OpenVINO and ncnn",
    "Batch 1",
    "Batch 8",
]
IMAGE_PEERS = "OpenCV and SciPy"
LINES = [  # the work, its peer, and its groups in the report
    ("3x3 convolutions, all three passes", "PyTorch", ["3x3"]),
    ("Other dense convolutions; unusual layers", "PyTorch", ["other dense", "other layers"]),
    ("Depthwise; narrow groups", "PyTorch", ["depthwise", "narrow groups"]),
    ("Pools; small layers; bfloat16", "PyTorch", ["pooling", "small", "bfloat16"]),
    ("Long kernels; pools of images", IMAGE_PEERS, ["long kernels", "pools of planes"]),
    (
        "A training step of `simple_cnn`; ResNet-18",
        "PyTorch",
        ["simple_cnn training step", "resnet18 training step"],
    ),
]


def medians(rows: list[Row], groups: list[str], peer: str) -> str:
    """Not means, which a few very slow cases of the peer's would lift."""
    names = groups if peer == "PyTorch" else [f"{group} / {peer}" for group in groups]
    ratios = [[ratio(row) for row in rows if group_of(row) == name] for name in names]
    return "; ".join(f"{median(each):.1f}x" for each in ratios) if any(ratios) else ""


def inside_pytorch() -> Iterator[list[str]]:
    rows = json.loads((ROOT / "perf/results/pytorch.json").read_text())["rows"]
    for network in dict.fromkeys(row["network"] for row in rows):
        own = [row for row in rows if row["network"] == network]
        usual = [row for row in own if row["pass"] != "frozen"]
        frozen = [row for row in own if row["pass"] == "frozen"]
        columns = [
            [row["eager"] / row["accelerate"] for row in usual],
            [*map(_backends_ratio, usual)],
            [*map(_backends_ratio, frozen)],
        ]
        yield [network, *(f"{median(each):.1f}x ({min(each):.2f}x)" for each in columns)]


def _backends_ratio(row: Row) -> float:
    return min(row["eager"], row["Inductor"]) / row["backend"]


def inference() -> Iterator[list[str]]:
    rows = json.loads((ROOT / "perf/results/inference.json").read_text())["rows"]
    for network in dict.fromkeys(row["network"] for row in rows):
        times = [row["seconds"] for row in rows if row["network"] == network]
        ratios = (min(map(each.get, ENGINES)) / each["numbaconv"] for each in times)
        yield [network, *(f"{each:.1f}x" for each in ratios)]


def figures() -> str:
    runs = [
        json.loads((ROOT / "perf/results" / name).read_text())["rows"] for name in RUNS.values()
    ]
    runs[1] = [row for row in runs[1] if row["peer"] == "PyTorch"]  # no other is held to AVX2
    lines = [
        [work, peer, *(medians(rows, groups, peer) for rows in runs)]
        for work, peer, groups in LINES
    ]
    losses = [f"{sum(ratio(row) < SLOW for row in rows)} of {len(rows)}" for rows in runs]
    lines.append([f"Cases under {SLOW}x", "", *losses])
    lines.append(["The worst case", "", *(f"{min(map(ratio, rows)):.2f}x" for rows in runs)])
    kernels = table(["Work", "Against", *RUNS], lines)
    networks = table(INFERENCE, [*inference()]), table(INSIDE, [*inside_pytorch()])
    return "\n{}\n{}\n{}\n".format(kernels, *networks)


def main(
    check: Annotated[bool, typer.Option(help="Only fail if the table is out of date.")] = False,
) -> None:
    readme = ROOT / "README.md"
    old = readme.read_text("utf-8")
    new, tables = FIGURES.subn(figures(), old)
    if not tables or (check and new != old):
        raise SystemExit("The README's table is missing or out of date. Run perf/readme.py.")
    if new != old:
        readme.write_text(new, "utf-8")


if __name__ == "__main__":
    typer.run(main)
