import re
from pathlib import Path

import pytest

from tests.helpers import needs

ROOT = Path(__file__).parents[2]
PAGES = {
    path.name: re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL)
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=needs("emulator"), id=f"{page}-emulator")
        if re.search("emulator|nc.trace", "".join(examples))
        else page
        for page, examples in PAGES.items()
        if examples
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    code = "\n".join(PAGES[page])
    for optional in re.findall(r"^import (torch|dask)", code, re.MULTILINE):
        pytest.importorskip(optional)
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "example"})


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
                slugs = [re.sub(r"[^\w-]", "", each.replace(" ", "-")) for each in headings]
                assert anchor in slugs, f"{page.name} links to {name}#{anchor}"
