"""Renders the JSON report. Fields are added over time, and never renamed."""

import json
from typing import Any

from shmemdoctor._version import __version__
from shmemdoctor.model import Device, Report, Run
from shmemdoctor.model.codec import encode
from shmemdoctor.report import DEVICE_FIELDS, SCHEMA, View


def render(report: Report, view: View) -> str:
    return document({**encode(report), "runs": [_run(run) for run in report.runs]})


def document(fields: dict[str, Any]) -> str:
    return json.dumps({"schema": SCHEMA, "shmemdoctor": __version__, **fields}, indent=2) + "\n"


def device_fields(device: Device) -> dict[str, Any]:
    return {name: getattr(device, name) for name in DEVICE_FIELDS}


def _run(run: Run) -> dict[str, Any]:
    return {
        **encode(run),
        "device": device_fields(run.device),
        "gaps": [str(gap) for gap in run.gaps],
        "warnings": [str(warning) for warning in run.warnings],
        "gap_details": encode(run.gaps),
        "warning_details": encode(run.warnings),
    }
