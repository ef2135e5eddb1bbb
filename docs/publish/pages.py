"""Fills in the manual's pages.

Each generated table or number stands between `<!-- name -->` and `<!-- end -->`.
"""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_PLACEHOLDER_PATTERN = re.compile(r"(<!-- ([\w-]+) -->).*?(<!-- end -->)", re.DOTALL)


def format_table(header, rows):
    lines = (header, ["---"] * len(header), *rows)
    return "\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def fill_placeholders(values):
    """Return each page's text by its path, with `values[name]` in each placeholder `name`."""

    def format_placeholder(match):
        start_marker, name, end_marker = match.groups()
        return f"{start_marker}{values[name]}{end_marker}"

    return {
        page: _PLACEHOLDER_PATTERN.sub(format_placeholder, page.read_text("utf-8"))
        for page in PAGES
    }
