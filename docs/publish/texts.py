"""Renders the manual's pages with their generated tables and numbers."""

from . import benchmarks, commands, maps, studies
from .pages import fill_placeholders


def render_pages():
    """Return each page's expected text, by its path."""
    builders = maps.TABLES | studies.TABLES | benchmarks.TABLES | commands.TABLES
    tables = {name: build_table() for name, build_table in builders.items()}
    return fill_placeholders(tables | maps.build_quotes() | benchmarks.build_quotes())
