"""Everything to run on a machine with a GPU, in under eight minutes: `python perf/gpu.py`.

It uses the packages that are there, installs nothing, and needs no network. First come the checks,
side by side: the contract test on hardware, hardware against the emulator, and compute-sanitizer.
Then the benchmark beside cuDNN has the GPU to itself, for the time that is left. Results are
written as they come, the most important first, so a run that is cut short keeps what it has.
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
ALGORITHMS = "depthwise", "stencil", "tiled", "gemm", "direct", "patch", "adaptive"


def checks(dry_run: bool) -> dict[str, list[str]]:
    """A dry run has the same commands on fewer cases, a pretended driver, and no sanitizer."""

    def pytest(file: str, selection: str) -> list[str]:
        # A newer library's warning must not cost the run.
        options = ["-q", "-W", "default", "-p", "no:cacheprovider"]
        options += ["-p", "tests.pretend_gpu"] * dry_run
        return [sys.executable, "-m", "pytest", *options, f"tests/{file}.py", "-k", selection]

    contracts = [
        *product(ALGORITHMS, ("float32", "float64")),
        ("tensor_core", "16"),
        ("tensor_core", "tf32"),
    ]
    contracts = contracts[: 1 if dry_run else None]
    commands = {
        f"contract, {name}, {dtype}": pytest(
            "contract/test_contract", f"cuda:0 and {name} and {dtype}"
        )
        for name, dtype in contracts
    }
    commands["tiles and batch chunks"] = pytest(
        "cuda/test_cuda", "cuda:0" + " and 128x32" * dry_run
    )
    commands["tensor cores"] = pytest(
        "cuda/test_tensor_core", "cuda:0" + " and (mma or 64x64)" * dry_run
    )
    commands["CuPy arrays"] = pytest("cuda/test_gpu", "not every_kernel")
    commands["against the emulator"] = pytest("cuda/test_gpu", "like_the_emulator")
    if not dry_run:  # PyTorch cannot be given a pretended GPU
        commands["PyTorch tensors"] = pytest("torch/test_accelerate", "on_a_gpu")
    for tool in ("memcheck", "racecheck")[: 1 if dry_run else None]:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        sanitizer += ["--report-api-errors", "no"]  # libraries probe the driver by trial and error
        name = f"the workload of {tool}, without the sanitizer" if dry_run else tool
        commands[name] = sanitizer * (not dry_run) + pytest("cuda/test_gpu", "on_its_own_memory")
    return commands


def run(name: str, command: list[str], seconds: float, folder: Path = ROOT) -> tuple[bool, str]:
    """Whether a command passed, and its part of the log."""
    start = monotonic()
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": paths}, "start_new_session": True}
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
        "--rehearse", dest="dry_run", action="store_true", help="a dry run on the emulator"
    )
    options = parser.parse_args()
    output, deadline = options.output.resolve(), monotonic() + TOTAL_SECONDS
    output.parent.mkdir(parents=True, exist_ok=True)

    if options.dry_run:
        print("A dry run on the emulator: nothing below runs on a GPU.", flush=True)
    log = output.with_suffix(".log")
    log.write_text("")

    def run_and_log(*arguments: object) -> tuple[bool, str]:
        passed, text = run(*arguments)
        with log.open("a", encoding="utf-8") as file:
            file.write(text)
        return passed, text

    commands = {} if options.skip_checks else checks(options.dry_run)
    with ThreadPoolExecutor(os.cpu_count() if options.dry_run else len(commands) or 1) as pool:
        outcomes = [
            *pool.map(run_and_log, commands, commands.values(), [CHECK_SECONDS] * len(commands))
        ]
    left = deadline - monotonic()
    benchmark = [sys.executable, "-m", "gpu_benchmark", str(output)]
    benchmark += [str(time() + left - CLOSING_SECONDS), *options.family]
    benchmark += ["--dry-run"] * options.dry_run
    outcomes.append(run_and_log("benchmark", benchmark, left, ROOT / "perf"))
    print(outcomes[-1][1][-4000:])
    sys.exit(not all(passed for passed, _ in outcomes))


if __name__ == "__main__":
    main()
