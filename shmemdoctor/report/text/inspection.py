"""Renders what `inspect` prints: a summary for each device, even of a library with thousands of kernels."""

import re

from shmemdoctor.model import Launch, Run
from shmemdoctor.report import words
from shmemdoctor.report.page import STYLES, Page

_SHOWN = 10
_NAMESPACE = re.compile(r"(\w+|\(anonymous namespace\))::")


def draw(page: Page, run: Run) -> None:
    page.blank()
    page.line(
        (f"{run.device.label}: {words.count(len(run.launches), 'kernel')}", "bold"),
        f", limit {run.device.shared_memory} B",
    )
    ranked = sorted(run.launches, key=lambda launch: (launch.verdict == "fits", -(launch.configs[0].shared or 0)))
    # A library has hundreds of instances of one template: the neediest stands for them.
    groups = words.grouped(ranked, lambda one: id(one) if page.view.verbose else (_template(one.kernel), one.verdict))
    shown = groups if page.view.verbose else groups[:_SHOWN]
    page.verbatim((f"  {'shared':>7} {'regs':>4} {'stack':>5} {'spills':>6} {'block':>5} {'room':>7}  kernel", "bold"))
    for launch, *others in shown:
        name, more = (_template(launch.kernel), f" (+{len(others)})") if others else (launch.kernel, "")
        name = name if page.view.verbose else shortened(name, page.view.width - 43 - len(more))
        style = "" if launch.verdict == "fits" else STYLES[launch.verdict]
        page.verbatim(f"  {_figures(launch)}  ", (name, style), (more, "dim"))
        if launch.verdict == "fails":
            needs = f"needs {words.amount(launch.required, launch.resource)}, and {launch.available} are available"
            page.line(needs, indent=4, label=(f"error[{words.code_of(launch)}]: ", STYLES["fails"]))
        elif launch.problem:
            page.line(f"{launch.site}: {launch.problem.message}", indent=4)
    if left := sum(map(len, groups[len(shown) :])):
        page.line((f"and {left} more; --verbose lists them", "dim"), indent=2)


def _template(name: str) -> str:
    return name.partition("<")[0]


LEGEND = (
    "Sizes are bytes. block: the most threads that can launch. room: what the static arrays leave for dynamic shared "
    "memory, with opt-in. -: not measured. (+N): other instances of that kernel, which need no more. "
    "A file does not say how its kernels are launched: unless --threads and "
    "--dynamic-shared do, only static shared memory is judged."
)


def shortened(name: str, room: int) -> str:
    """A library's kernels share their namespaces, so those go first, then the parameters, then the middle."""
    if len(name) > room:
        name = _NAMESPACE.sub("", name.removeprefix("void "))
    if len(name) > room:
        name = name.partition("(")[0] if name.endswith(")") and "<" not in name else re.sub(r">\(.*\)$", ">", name)
    head = (room - 3) // 2
    return name if len(name) <= room else f"{name[:head]}...{name[head + 3 - room :]}"


def _figures(launch: Launch) -> str:
    usage = launch.usage
    figures = (
        (usage.registers, usage.stack, usage.spills, usage.max_threads, usage.dynamic_room) if usage else (None,) * 5
    )
    pairs = zip((launch.configs[0].shared, *figures), (7, 4, 5, 6, 5, 7), strict=True)
    return " ".join(f"{'-' if value is None else value:>{width}}" for value, width in pairs)
