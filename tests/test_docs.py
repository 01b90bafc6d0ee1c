import re
from pathlib import Path

import pytest
from helpers import needs

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/api.md",
        "docs/networks.md",
        "docs/profiler.md",
        pytest.param("docs/cuda.md", marks=needs("emulator")),
    ],
)
def test_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
