import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]}
CODE = {name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M) for name, page in PAGES.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PAGES if CODE[name]])
def test_the_code_runs(name):
    Path("page.py").write_text("\n".join(CODE[name]))
    environment = os.environ | {"MPLBACKEND": "agg"}
    result = subprocess.run([sys.executable, "page.py"], env=environment, capture_output=True, text=True, timeout=580)
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    prose = re.sub(r"```.*?```|`[^`]*`", "", PAGES[name].read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
