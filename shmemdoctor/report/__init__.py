"""Renders a report in any format, and loads only the module that this takes."""

import pkgutil
from dataclasses import dataclass

from shmemdoctor.model import Report

SCHEMA = 1
DEVICE_FIELDS = ("name", "arch", "shared_memory")
FORMATS = {
    "text": "terminal:render",
    "json": "json_report:render",
    "markdown": "documents:render_markdown",
    "html": "documents:render_html",
    "github": "ci_formats:render_github",
    "junit": "ci_formats:render_junit",
    "sarif": "ci_formats:render_sarif",
}


@dataclass(frozen=True)
class View:
    """Describes where the report will be read."""

    width: int = 80
    color: bool = False
    unicode: bool = True
    verbose: bool = False


def render(report: Report, format_name: str, view: View) -> str:
    renderer = pkgutil.resolve_name(f"{__name__}.{FORMATS[format_name]}")
    return str(renderer(report, view))
