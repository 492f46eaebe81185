"""Sphinx settings. `make docs` builds the manual."""

import jax_sgmc_data

project = "jax_sgmc_data"
release = jax_sgmc_data.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
myst_heading_anchors = 3
default_role = "code"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_use_ivar = True
