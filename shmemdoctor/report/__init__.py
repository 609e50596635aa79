"""Renders a report in any format, and loads only the module that this takes."""

import importlib
from dataclasses import dataclass

from shmemdoctor.model import Report

SCHEMA = 1
DEVICE_FIELDS = ("name", "arch", "shared_memory")
FORMATS = {
    "text": "terminal",
    "json": "json_report",
    **{name: name for name in ("markdown", "html", "github", "junit", "sarif")},
}


@dataclass(frozen=True)
class View:
    """Describes where the report will be read."""

    width: int = 80
    color: bool = False
    unicode: bool = True
    verbose: bool = False


def render(report: Report, format_name: str, view: View) -> str:
    renderer = importlib.import_module(f"{__name__}.formats.{FORMATS[format_name]}")
    return str(renderer.render(report, view))
