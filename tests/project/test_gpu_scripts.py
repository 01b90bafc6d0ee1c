"""No script may change a GPU's settings."""

import re
import subprocess
from pathlib import Path

PERF = Path(__file__).parents[2] / "perf"


def test_nsight_leaves_the_clocks_alone(monkeypatch):
    commands = []

    def run(command, **_):
        commands.append(" ".join(map(str, command)))
        command[command.index("--log-file") + 1].touch()

    monkeypatch.syspath_prepend(PERF)
    from gpu_benchmark import nsight

    monkeypatch.setattr(subprocess, "run", run)
    nsight.profiled()
    (command,) = commands
    assert "--clock-control none" in command.partition("-m gpu_benchmark")[0]


def test_no_other_script_starts_a_tool_that_could():
    tools = re.compile(r'\["ncu"|nvidia-smi|nvml')
    assert [path.name for path in PERF.rglob("*.py") if tools.search(path.read_text())] == [
        "nsight.py"
    ]
