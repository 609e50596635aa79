"""Renders what `explain` prints."""

from collections.abc import Sequence

from shmemdoctor.devices import representatives
from shmemdoctor.logs.explanations import FUTILE
from shmemdoctor.model import CaseNote
from shmemdoctor.model.codec import encode
from shmemdoctor.model.finding import Explanation, Finding
from shmemdoctor.report import View, words
from shmemdoctor.report.formats.json_report import document
from shmemdoctor.report.page import ARROW, HELP, NOTE, Page

_UNITS = {"shared_memory": "B", "tensor_memory": "columns", "threads": "threads", "registers": "registers"}


def as_json(explanation: Explanation) -> str:
    return document(encode(explanation))


def as_text(explanation: Explanation, view: View) -> str:
    page = Page(view)
    if not explanation.findings:
        page.line("No error that shmemdoctor knows was found in this log. That does not mean that the run was sound.")
    for finding in explanation.findings:
        _draw(page, finding, next((case for case in explanation.cases if case.name == finding.case), None))
    if explanation.omitted:
        page.blank()
        page.line(f"{words.count(explanation.omitted, 'more error')} left out")
    return page.finish()


def _draw(page: Page, finding: Finding, case: CaseNote | None) -> None:
    code = finding.kind.replace("_", "-")
    is_plain = finding.kind in ("unclear", "unrelated")
    severity = (f"error[{code}]: ", "bold red") if finding.fatal else (f"harmless[{code}]: ", "green")
    label = (f"{code}: ", "bold yellow") if is_plain else severity
    page.blank()
    page.line((_headline(finding), "bold"), f" ({finding.count} times)" if finding.count > 1 else "", label=label)
    if finding.site:
        within = ", ".join(filter(None, [finding.library, finding.direction and f"{finding.direction} pass"]))
        page.line(words.short_site(finding.site), f" ({within})" if within else "", indent=2, label=ARROW)
    if finding.config:
        page.line(words.setting_text(finding.config), indent=2, label=("config: ", "bold"))
    if finding.fatal:
        for note in _notes(finding):
            page.line(note, indent=2, label=NOTE)
    if case:
        label = ("one cause: " if finding.kind == "unclear" else "known case: ", "bold")
        page.line(f"{case.name}. {case.cause} {case.fix}", indent=2, label=label, hang=8)
        page.line(f"`shmemdoctor reproduce {case.name}` shows it", indent=8)
    if finding.advice:
        page.line(finding.advice, indent=2, label=HELP)
    if finding.command:
        page.line("find the launches that fail, and settings that work:", indent=2, label=HELP)
        page.verbatim("    ", (finding.command, "bold"))


def _headline(finding: Finding) -> str:
    required, available, unit = finding.required, finding.available, _UNITS.get(finding.kind)
    if required is None:
        is_unnamed = finding.kernel and finding.kernel not in finding.message
        return f"{finding.kernel}: {finding.message}" if is_unnamed else finding.message
    needs = f"{finding.kernel or 'a kernel'} needs {required} {unit}"
    if available is None:
        return f"{needs}; the log does not give the limit"
    too_much = f": {required - available} {unit} too much"
    excess = too_much if required > available else ", and it is the rest of its use that passes that"
    return f"{needs}, the limit is {available}{excess}"


def _notes(finding: Finding) -> list[str]:
    notes = [finding.meaning]
    if finding.kind in ("shared_memory", "tensor_memory"):
        notes.append(FUTILE)
    if finding.architectures:
        notes.append(f"A limit does not identify the card. This one is that of {_gpus(finding.architectures)}.")
    if finding.required and finding.kind == "shared_memory" and (finding.room or finding.architectures):
        room = f"These have room for this much, though the need differs by GPU: {_gpus(finding.room)}."
        notes.append(room if finding.room else "No GPU in the catalogue has room for this much.")
    return notes


def _gpus(architectures: Sequence[str]) -> str:
    examples = {device.arch: device.name for device in representatives()}
    return ", ".join(f"{arch} ({examples[arch]})" for arch in architectures)
