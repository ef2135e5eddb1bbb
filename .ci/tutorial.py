"""Follows the tutorial at full length in the current directory, as a reader would."""

import re
import shutil
import sys
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"

shutil.copy(DOCS_DIRECTORY / "examples/kiln.py", ".")
sys.path.insert(0, str(Path.cwd()))
scope = {"__name__": "__main__"}
for block in re.findall(
    r"(?ms)^```python\n(.*?)^```", (DOCS_DIRECTORY / "tutorial.md").read_text("utf-8")
):
    exec(block, scope)
