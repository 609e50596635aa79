"""Makes the report's JSON Schema from the records. `python -m shmemdoctor.report.json_schema` prints it."""

import ast
import dataclasses
import inspect
import itertools
import json
import types
import typing
from typing import Any, Literal

from shmemdoctor.model import Device, Notice, Report, Run
from shmemdoctor.report import DEVICE_FIELDS, SCHEMA

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# Those of the contract, which every report of this schema has. Later fields may be missing from an older one.
_ALWAYS = {
    "Run": ("executed", "exhaustive", "gaps", "launches"),
    "Launch": ("resource", "required", "available", "configs", "buffers", "closest", "smallest"),
    "Config": ("shared", "fits", "measured"),
    "Buffer": ("source",),
}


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
