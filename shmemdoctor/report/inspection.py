"""What `inspect` prints: a summary for each device, even of a library with thousands of kernels."""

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
    shown = ranked if page.view.verbose else ranked[:_SHOWN]
    page.verbatim((f"  {'shared':>7} {'regs':>4} {'stack':>5} {'spills':>6} {'block':>5} {'room':>7}  kernel", "bold"))
    for launch in shown:
        name = launch.kernel if page.view.verbose else shortened(launch.kernel, page.view.width - 43)
        page.verbatim(f"  {_figures(launch)}  ", (name, "" if launch.verdict == "fits" else STYLES[launch.verdict]))
        if launch.verdict == "fails":
            needs = f"needs {words.amount(launch.required, launch.resource)}, and {launch.available} are available"
            page.line(needs, indent=4, label=(f"error[{words.code_of(launch)}]: ", STYLES["fails"]))
        elif launch.problem:
            page.line(f"{launch.site}: {launch.problem.message}", indent=4)
    if len(shown) < len(ranked):
        page.line((f"and {len(ranked) - len(shown)} more; --verbose lists them", "dim"), indent=2)


LEGEND = (
    "Sizes are bytes. block: the most threads that can launch. room: what the static arrays leave for dynamic shared "
    "memory, with opt-in. -: not measured. A file does not say how its kernels are launched: unless --threads and "
    "--dynamic-shared do, only static shared memory is judged."
)


def shortened(name: str, room: int) -> str:
    """A library's kernels share their namespaces, so those go first, then the end."""
    if len(name) > room:
        name = _NAMESPACE.sub("", name.removeprefix("void "))
    return name if len(name) <= room else f"{name[: room - 3]}..."


def _figures(launch: Launch) -> str:
    usage = launch.usage
    figures = (
        (usage.registers, usage.stack, usage.spills, usage.max_threads, usage.dynamic_room) if usage else (None,) * 5
    )
    pairs = zip((launch.configs[0].shared, *figures), (7, 4, 5, 6, 5, 7), strict=True)
    return " ".join(f"{'-' if value is None else value:>{width}}" for value, width in pairs)
