"""Renders what `explain` prints: what failed, then the thing to do, then why."""

from collections.abc import Sequence

from shmemdoctor.devices import common_devices, examples_of
from shmemdoctor.languages import abilities_of
from shmemdoctor.model import CaseNote
from shmemdoctor.model.codec import encode
from shmemdoctor.model.finding import Explanation, LoggedFailure, Step
from shmemdoctor.model.launch import grouped
from shmemdoctor.report import View, words
from shmemdoctor.report.json_report import document
from shmemdoctor.report.page import ARROW, Page

_UNITS = {
    "tensor_memory": "columns of tensor memory",
    "threads": "threads",
    "registers": "registers a thread",
    "grid": "blocks along one axis of its grid",
}
_OTHER_MAKERS = {"jax": "JAX", "cuda": "CUDA", "hip": "HIP"}
_HAPPENINGS = {
    "shared_memory": "{} needs more shared memory than it can have",
    "registers": "{} needs more registers than a thread can have",
    "launch_resources": "{} was launched with more threads than there are registers for",
    "address_space": "{} used an instruction on the wrong kind of memory",
    "grid": "{} has too long a grid",
    "cooperative_grid": "{} has too many blocks for a cooperative launch",
    "cluster": "{} asks for too large a cluster",
    "global_scratch": "{} needs scratch memory, and no allocator is set",
    "compiler_crash": "{} could not be compiled",
}
_FIX, _OR, _WHY = ("fix: ", "bold green"), ("or:  ", "green"), ("why: ", "bold cyan")
_MOST_EXAMPLES = 3


def as_json(explanation: Explanation) -> str:
    return document(encode(explanation))


def as_text(explanation: Explanation, view: View) -> str:
    page = Page(view)
    if not explanation.findings:
        page.line("No error that shmemdoctor knows was found in this log. That does not mean that the run was sound.")
    cases = {case.name: case for case in explanation.cases}
    # Failures with one remedy share it, so that it is said once.
    for alike in grouped(explanation.findings, lambda one: (one.kind, one.fatal, one.steps, one.case)):
        page.blank()
        if alike[0].fatal:
            _draw_failures(page, alike, cases.get(alike[0].case or ""))
        else:
            _draw_survived(page, alike)
    if explanation.omitted:
        page.blank()
        page.line(f"{words.count(explanation.omitted, 'more error')} left out")
    return page.finish()


def _draw_failures(page: Page, alike: Sequence[LoggedFailure], case: CaseNote | None) -> None:
    first = alike[0]
    code = "dtype" if first.dtype else first.kind.replace("_", "-")
    is_plain = first.kind in ("unclear", "unrelated")
    for finding in alike:
        _draw_headline(page, finding, (f"{code}: ", "bold yellow") if is_plain else (f"error[{code}]: ", "bold red"))
    for number, step in enumerate(first.steps):
        page.blank()
        page.line(step.text, indent=2, label=_OR if number else _FIX)
        _draw_commands(page, step, 9)
    page.blank()
    page.line(" ".join(_reasons(first)), indent=2, label=_WHY)
    if case:
        page.blank()
        shown = "" if "windows" in first.systems else f" `shmemdoctor reproduce {case.name}` shows it."
        page.line(f"{case.title}. {case.fix}{shown}", indent=2, label=("known case: ", "bold"), hang=7)


def _draw_survived(page: Page, alike: Sequence[LoggedFailure]) -> None:
    first = alike[0]
    _draw_headline(page, first, (f"harmless[{first.kind.replace('_', '-')}]: ", "green"))
    if len(alike) > 1:
        page.line(f"The log has {len(alike) - 1} more like it.", indent=2)
    for step in first.steps:
        page.line(step.text, indent=2)
        _draw_commands(page, step, 4)


def _draw_headline(page: Page, finding: LoggedFailure, label: tuple[str, str]) -> None:
    times = f" ({finding.count} times)" if finding.count > 1 else ""
    headline = _headline(finding)
    if len(label[0]) + len(headline.split()[0]) > page.view.width:
        headline = f"\n{headline}"  # a generated name may need a whole line
    page.line((headline, "bold"), times, label=label, hang=2)
    if finding.site:
        direction = f" ({finding.direction} pass)" if finding.direction else ""
        page.line(words.short_site(finding.site), direction, indent=2, label=ARROW)
    if finding.required is None and finding.kind in _HAPPENINGS:
        page.line(finding.message, indent=2, label=("log: ", "bold"))
    if finding.config:
        page.line(words.setting_text(finding.config), indent=2, label=("config: ", "bold"))


def _draw_commands(page: Page, step: Step, indent: int) -> None:
    for command in step.commands:
        page.verbatim(" " * indent, (command, "bold"))  # never wrapped, so that it can be pasted


def _headline(finding: LoggedFailure) -> str:
    required, available = finding.required, finding.available
    maker = finding.origin and _OTHER_MAKERS.get(finding.origin, abilities_of(finding.origin).title)
    on_device = f" on {finding.device}" if finding.device else ""
    kernel = finding.kernel or " ".join(filter(None, ["a", maker, "kernel"]))
    if finding.dtype:
        return f"{kernel} uses {finding.dtype}, which {finding.device or 'this GPU'} lacks"
    if required is None:
        if finding.kind not in _HAPPENINGS:
            return f"{finding.kernel}: {finding.message}" if finding.kernel else finding.message
        limit = f" ({_amount(available, finding)})" if available else ""
        return _HAPPENINGS[finding.kind].format(kernel) + limit + (f", on {finding.device}" if finding.device else "")
    needs = f"{kernel} needs {_amount(required, finding)} {_UNITS.get(finding.kind, 'of shared memory')}"
    if available is None:
        return f"{needs}, which is more than it can have{on_device}"
    if required <= available:
        return f"{needs}, and with what else it uses passes the limit of {_amount(available, finding)}{on_device}"
    return f"{needs}; the limit{on_device} is {_amount(available, finding)}"


def _amount(value: int, finding: LoggedFailure) -> str:
    return f"{words.kibibytes(value)} KiB" if finding.kind == "shared_memory" else str(value)


def _reasons(finding: LoggedFailure) -> list[str]:
    reasons = [finding.meaning]
    if finding.kind != "shared_memory":
        return reasons
    if finding.required and finding.available:
        reasons.append(f"This one needs {finding.required} bytes and can have {finding.available}.")
    reasons.append("Freeing VRAM or raising Docker's --shm-size cannot help.")
    if finding.architectures and not finding.device:
        suspects = words.listed(device.name for device in examples_of(finding.architectures))
        reasons.append(f"The log does not say which GPU failed, but that is the limit of the {suspects}, among others.")
    larger = [device.name for device in common_devices() if device.arch in finding.room][:_MOST_EXAMPLES]
    if larger and finding.available:
        reasons.append(f"There is room for this much on the {words.listed(larger)}, though the need differs by GPU.")
    return reasons
