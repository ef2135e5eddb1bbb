"""Sphinx's settings. From the repository's root: sphinx-build -W -c docs . build/site"""

from boundedpolicies import __version__

project = "boundedpolicies"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "studies/**.md"]
exclude_patterns = [".*", "build", "out"]
myst_heading_anchors = 3
smartquotes = False  # It would turn --loc into a dash, and curl the quotes of arguments.

default_role = "code"  # Docstrings mark code with single backticks.
add_module_names = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_use_ivar = True

html_theme = "furo"
html_title = project
html_show_copyright = False
