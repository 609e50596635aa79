"""Renders workflow commands, which GitHub Actions shows as annotations on the lines of a pull request."""

import os
from collections.abc import Sequence

from shmemdoctor.model import Report
from shmemdoctor.report import View, words
from shmemdoctor.report.content import summaries
from shmemdoctor.report.content.remarks import Remark, remarks_of

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
_MOST_IN_ONE = 8


def render(report: Report, view: View) -> str:
    shown = [remark for remark in remarks_of(report) if view.verbose or not (remark.launch and remark.level == "note")]
    # GitHub shows ten annotations of a level for each step, so those on one line are joined.
    groups = words.grouped(shown, lambda remark: (remark.level, remark.code, remark.location))
    # Nothing of the user's is in the closing lines, which are no commands.
    closing = [f"shmemdoctor: {summaries.outcome(report)[1]}"]
    return "".join(f"{line}\n" for line in (*map(_command, groups), *closing))


def _command(remarks: Sequence[Remark]) -> str:
    first, properties = remarks[0], {}
    if first.location and not os.path.isabs(first.location.path):
        properties["file"] = first.location.path
        properties.update({"line": str(first.location.line)} if first.location.line else {})
    properties["title"] = f"shmemdoctor[{first.code}]: {first.title}"
    texts = [remark.text for remark in remarks[:_MOST_IN_ONE]]
    texts += [f"and {len(remarks) - len(texts)} more on this line"] if len(remarks) > len(texts) else []
    fields = ",".join(
        f"{name}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}" for name, value in properties.items()
    )
    message = _escaped("\n\n".join(texts))
    return f"::{_COMMANDS[first.level]} {fields}::{message}"


def _escaped(text: str) -> str:
    return words.printable(text).replace("→", "->").replace("%", "%25").replace("\n", "%0A")
