"""Reads a saved JSON report."""

from pathlib import Path
from typing import Any

from shmemdoctor.analysis.verdicts import run_verdict
from shmemdoctor.errors import UsageError
from shmemdoctor.files.reading import read_json
from shmemdoctor.model import Launch, Report
from shmemdoctor.model.codec import DecodeError, decode
from shmemdoctor.report import SCHEMA


def read_report(path: Path) -> Report:
    document = read_json(path)
    if not isinstance(document, dict) or "schema" not in document or not isinstance(document.get("runs"), list):
        raise UsageError(f"{path} is not a report: save one with `check --format json`, or scan, reproduce or inspect")
    if document["schema"] != SCHEMA:
        raise UsageError(f"{path} has schema {document['schema']!r}, and this shmemdoctor reads up to schema {SCHEMA}")
    try:
        report = decode(Report, {**document, "runs": [_with_notices(run) for run in document["runs"]]}, "report")
    except DecodeError as error:
        raise UsageError(f"{path} is damaged: {error}") from None
    if not report.runs:
        raise UsageError(f"{path} has no runs")
    for run in report.runs:
        if damaged := next((launch for launch in run.launches if not _is_whole(launch)), None):
            raise UsageError(f"{path} is damaged: the launch of {damaged.kernel} lacks some of its settings")
        if run.verdict != "not_applicable" and run.verdict != run_verdict(run.launches, run.gaps):
            raise UsageError(
                f"{path} is damaged: the verdict on {run.device.name} does not follow from its launches and gaps"
            )
    return report


def _with_notices(run: Any) -> Any:
    """The JSON has each gap and warning both as a line and as a record."""
    if not isinstance(run, dict):
        return run
    notices = {}
    for kind in ("gap", "warning"):
        lines = run.get(f"{kind}s", [])
        plain = [{"code": kind, "message": line} for line in lines] if isinstance(lines, list) else lines
        notices[f"{kind}s"] = run.get(f"{kind}_details") or plain
    return {**run, **notices}


def _is_whole(launch: Launch) -> bool:
    changes = (launch.closest, launch.smallest, launch.fastest, launch.author_fix, *launch.rejected, *launch.unproven)
    return bool(launch.configs) and all(one.changed_from.keys() <= one.setting.keys() for one in changes if one)
