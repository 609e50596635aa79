"""Writes and reads the JSON report, and makes its schema. Fields are added over time, and never renamed.

What earlier releases wrote is brought up to date as it is read, so that no renderer knows of them.
`python -m shmemdoctor.report.json_report` prints the schema.
"""

import ast
import dataclasses
import inspect
import itertools
import json
import types
import typing
from pathlib import Path
from typing import Any, Literal

from shmemdoctor._version import __version__
from shmemdoctor.analysis.verdicts import run_verdict
from shmemdoctor.errors import UsageError
from shmemdoctor.model import Answer, Device, Launch, Notice, Portable, Report, Run
from shmemdoctor.model.codec import DecodeError, decode, encode
from shmemdoctor.report import DEVICE_FIELDS, SCHEMA, View
from shmemdoctor.store.files import read_json

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# Those of the contract, which every report of this schema has. Later fields may be missing from an older one.
_ALWAYS = {
    "Run": ("executed", "exhaustive", "gaps", "launches"),
    "Launch": ("resource", "required", "available", "configs", "buffers", "closest", "smallest"),
    "Config": ("shared", "fits", "measured"),
    "Buffer": ("source",),
}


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
        "answer": run.answer,
    }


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
        if run.verdict != "not_applicable" and run.verdict != run_verdict(run.launches, run.gaps, run.coverage):
            raise UsageError(
                f"{path} is damaged: the verdict on {run.device.name} does not follow from its launches and gaps"
            )
    return dataclasses.replace(report, portable=tuple(_with_number(one, report.runs) for one in report.portable))


def _with_number(portable: Portable, runs: tuple[Run, ...]) -> Portable:
    """The first release does not say which of a line's launches a setting is for: the one with that fix."""
    if portable.number is not None:
        return portable
    for run in (run for run in runs if (run.subject, run.triton) == (portable.subject, portable.triton)):
        line = (launch for launch in run.launches if launch.identity.line == (portable.kernel, portable.site))
        for number, launch in enumerate(line):
            if any(fix and fix.setting == portable.setting for fix in (launch.closest, launch.smallest)):
                return dataclasses.replace(portable, number=number)
    return portable


def _with_notices(run: Any) -> Any:
    """The JSON has each gap and warning both as a line and as a record. The first release has only the lines."""
    if not isinstance(run, dict):
        return run
    notices = {}
    for kind in ("gap", "warning"):
        lines = run.get(f"{kind}s", [])
        plain = [{"code": kind, "message": line} for line in lines] if isinstance(lines, list) else lines
        notices[f"{kind}s"] = run.get(f"{kind}_details") or plain
    return {**run, **notices}


def _is_whole(launch: Launch) -> bool:
    fixes = launch.closest, launch.smallest, launch.fastest, launch.unproven_fix, launch.author_fix
    changes = (*fixes, *launch.rejected, *launch.unproven)
    return bool(launch.configs) and all(one.changed_from.keys() <= one.setting.keys() for one in changes if one)


def report_schema() -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    _shape(Report, definitions)
    report = definitions.pop("Report")
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"shmemdoctor report, schema {SCHEMA}",
        "type": "object",
        "required": ["schema", *report["required"]],
        "properties": {"schema": {"const": SCHEMA}, "shmemdoctor": {"type": "string"}, **report["properties"]},
        "$defs": dict(sorted(definitions.items())),
    }


def _shape(kind: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        if all(part in _TYPES for part in parts):
            return {"type": [_TYPES[part] for part in parts]}
        return {"anyOf": [_shape(part, definitions) for part in parts]}
    if origin is Literal:
        return {"enum": list(parts)}
    if origin is tuple:
        return {"type": "array", "items": _shape(parts[0], definitions)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _shape(parts[1], definitions)}
    if kind in _TYPES:
        return {"type": _TYPES[kind]}
    if kind.__name__ not in definitions:
        definitions[kind.__name__] = _record(kind, definitions)
    return {"$ref": f"#/$defs/{kind.__name__}"}


def _record(kind: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    if kind is Device:
        hints = {name: hints[name] for name in DEVICE_FIELDS}
    elif kind is Run:
        hints |= dict.fromkeys(("gaps", "warnings"), tuple[str, ...])
        hints |= dict.fromkeys(("gap_details", "warning_details"), tuple[Notice, ...])
        hints["answer"] = Answer | None
    missing = dataclasses.MISSING
    required = [
        one.name for one in dataclasses.fields(kind) if one.default is missing and one.default_factory is missing
    ]
    described = {name: {"description": text} for name, text in _docstrings(kind).items()}
    return {
        "type": "object",
        **described.get("", {}),
        "required": [*required, *_ALWAYS.get(kind.__name__, ())],
        "properties": {name: _shape(hint, definitions) | described.get(name, {}) for name, hint in hints.items()},
    }


def _docstrings(kind: Any) -> dict[str, str]:
    """Returns the text below each field, and the record's own under an empty name. Python keeps only the last."""
    (record,) = ast.parse(inspect.getsource(kind)).body
    assert isinstance(record, ast.ClassDef)
    return {
        ast.unparse(above.target) if isinstance(above, ast.AnnAssign) else "": str(ast.literal_eval(below.value))
        for above, below in itertools.pairwise([None, *record.body])
        if isinstance(below, ast.Expr)
    }


if __name__ == "__main__":
    print(json.dumps(report_schema(), indent=1))
