"""Everything to run on a machine with a GPU, in under eight minutes: `python perf/gpu.py`.

It uses the packages that are there, installs nothing, and needs no network. First come the checks,
side by side: the contract test on hardware, hardware against the emulator, and compute-sanitizer.
Then the benchmark beside cuDNN has the GPU to itself, for the time that is left.
"""

import argparse
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from tempfile import TemporaryFile
from time import monotonic, time

ROOT = Path(__file__).resolve().parent.parent
CHECK_SECONDS, TOTAL_SECONDS, CLOSING_SECONDS = 210, 470, 30
ALGORITHMS = "depthwise", "tiled", "gemm", "direct"


def checks(rehearsal: bool) -> dict[str, list[str]]:
    """A rehearsal has the same commands on fewer cases, a pretended driver, and no sanitizer."""

    def pytest(file: str, selection: str) -> list[str]:
        # A newer library's warning must not cost the run.
        options = [
            "-q",
            "-W",
            "default",
            "-p",
            "no:cacheprovider",
            *["-p", "tests.pretend_gpu"] * rehearsal,
        ]
        return [sys.executable, "-m", "pytest", *options, f"tests/{file}.py", "-k", selection]

    contracts = [
        *product(ALGORITHMS, ("float32", "float64")),
        ("tensor_core", "16"),
        ("tensor_core", "tf32"),
    ]
    contracts = contracts[: 1 if rehearsal else None]
    commands = {
        f"contract, {name}, {dtype}": pytest(
            "contract/test_contract", f"cuda:0 and {name} and {dtype}"
        )
        for name, dtype in contracts
    }
    commands["tiles and pieces"] = pytest("cuda/test_cuda", "cuda:0" + " and 128x32" * rehearsal)
    commands["tensor cores"] = pytest(
        "cuda/test_tensor_core", "cuda:0" + " and (mma or 64x64)" * rehearsal
    )
    commands["CuPy arrays"] = pytest("cuda/test_gpu", "not every_kernel")
    commands["against the emulator"] = pytest("cuda/test_gpu", "like_the_emulator")
    if not rehearsal:  # PyTorch cannot be given a pretended GPU
        commands["PyTorch tensors"] = pytest("torch/test_accelerate", "on_a_gpu")
    for tool in ("memcheck", "racecheck")[: 1 if rehearsal else None]:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        sanitizer += ["--report-api-errors", "no"]  # libraries probe the driver by trial and error
        name = f"the workload of {tool}, without the sanitizer" if rehearsal else tool
        commands[name] = sanitizer * (not rehearsal) + pytest("cuda/test_gpu", "on_its_own_memory")
    return commands


def run(name: str, command: list[str], seconds: float) -> tuple[bool, str]:
    """Whether a command passed, and its part of the log."""
    start = monotonic()
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    options = {"cwd": ROOT, "env": os.environ | {"PYTHONPATH": paths}, "start_new_session": True}
    with TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(command, stdout=log, stderr=log, **options)
            status = process.wait(seconds)
        except subprocess.TimeoutExpired as error:
            os.killpg(process.pid, signal.SIGKILL)  # its children too, or they would hold the GPU
            status = error
        except OSError as error:
            status = error
        log.seek(0)
        text = f"{log.read()}exit status: {status}"
    passed = status == 0 and " skipped" not in text  # a test that was skipped has checked nothing
    heading = f"{'passed' if passed else 'FAILED'}: {name} ({monotonic() - start:.0f} s)"
    print(heading if passed else f"{heading}\n{text[-1500:]}", flush=True)
    return passed, f"==== {heading}\n{text}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output",
        type=Path,
        default=ROOT / "perf/results/gpu",
        help="written as .log, .json, .md and .png",
    )
    parser.add_argument("--family", action="append", default=[], help="benchmark only this one")
    parser.add_argument(
        "--skip-checks", action="store_true", help="give the benchmark all the time"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="on the emulator, small and untimed"
    )
    options = parser.parse_args()
    output, deadline = options.output.resolve(), monotonic() + TOTAL_SECONDS
    output.parent.mkdir(parents=True, exist_ok=True)

    if options.rehearse:
        print("A rehearsal on the emulator: nothing below runs on a GPU.", flush=True)
    commands = {} if options.skip_checks else checks(options.rehearse)
    with ThreadPoolExecutor(os.cpu_count() if options.rehearse else len(commands) or 1) as pool:
        outcomes = [*pool.map(run, commands, commands.values(), [CHECK_SECONDS] * len(commands))]
    left = deadline - monotonic()
    benchmark = [
        sys.executable,
        "perf/gpu_benchmark.py",
        str(output),
        str(time() + left - CLOSING_SECONDS),
    ]
    outcomes.append(
        run("benchmark", benchmark + ["--rehearse"] * options.rehearse + options.family, left)
    )
    output.with_suffix(".log").write_text("".join(text for _, text in outcomes), encoding="utf-8")
    print(outcomes[-1][1][-4000:])
    sys.exit(not all(passed for passed, _ in outcomes))


if __name__ == "__main__":
    main()
