"""The examples of the docs run, and so do those of the first release. Links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from tests.helpers import STORED, needs

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def programs():
    """Each page's examples as one program, and the released one wherever that is different."""
    names = {}
    for page in PAGES:
        if examples := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            names["\n".join(examples)] = page.name
    released = sorted(STORED.glob("examples/*.txt"))
    assert released
    for path in released:
        names.setdefault(path.read_text("utf-8"), f"released {path.stem}.md")
    for code, name in names.items():
        uses_cuda = re.search("emulator|nc.trace", code)
        yield pytest.param(code, marks=needs("emulator") if uses_cuda else (), id=name)


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")  # as Inductor is imported
@pytest.mark.parametrize("code", [*programs()])
def test_examples_run(code, tmp_path, monkeypatch):
    for optional in re.findall(r"^import (torch|dask)", code, re.MULTILINE):
        pytest.importorskip(optional)
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "example.py").write_text(code, "utf-8")  # the tracer reads its lines
    runpy.run_path(str(script), run_name="example")


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
                slugs = [re.sub(r"[^\w-]", "", each.replace(" ", "-")) for each in headings]
                assert anchor in slugs, f"{page.name} links to {name}#{anchor}"
