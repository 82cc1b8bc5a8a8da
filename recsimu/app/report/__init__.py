"""The HTML reports of a run and of a reproduction. Each is one file that loads nothing and runs no script.

`page` defines the sections and renders them, and `plots` draws their SVG. `run_report` and `reproduction_report` build
the two pages from those parts.
"""

from recsimu.app.report.findings import Findings
from recsimu.app.report.run_report import render

__all__ = ["Findings", "render"]
