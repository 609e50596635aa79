"""Draws several Tritons side by side, and a measurement beside its report."""

from collections.abc import Sequence

from shmemdoctor.analysis.versions import numbered, torch_pinning
from shmemdoctor.model import Comparison, Launch, Report, VersionChange
from shmemdoctor.report import words
from shmemdoctor.report.page import HELP, STYLES, Page, Part

_COLUMN, _NAMES = 17, 26


def draw(page: Page, report: Report) -> None:
    versioned = [run for run in report.runs if run.triton]
    if len({run.triton for run in versioned}) < 2:
        return
    per_table = max(2, (page.view.width - _NAMES) // _COLUMN)
    for runs in words.grouped(versioned, lambda run: (run.subject, run.device.label)):
        subject, device = runs[0].subject, runs[0].device
        page.blank()
        page.line((f"{subject} on {device.label}, which has {device.shared_memory} B: need by Triton version", "bold"))
        for start in range(0, len(runs), per_table):
            shown = runs[start : start + per_table]
            launches = [numbered(run) for run in shown]
            names = dict.fromkeys(name for own in launches for name in own)
            rows: list[list[Part]] = [[name, *(_cell(own.get(name)) for own in launches)] for name in names]
            rows.append([("the run", "bold"), *((run.verdict, STYLES[run.verdict]) for run in shown)])
            titles = [f"{run.triton}\ntorch {torch_pinning(run.triton) or '?'}" for run in shown]
            page.table(["", *titles], rows, right=range(1, len(shown) + 1))
        _changes(page, [one for one in report.versions if (one.subject, one.device) == (subject, device.name)])


def _cell(launch: Launch | None) -> Part:
    if launch is None:
        return "-", "dim"
    texts = {"fits": str(launch.required), "fails": f"✗ {launch.required}", "broken": "crash", "incomplete": "?"}
    return texts[launch.verdict], STYLES[launch.verdict]


def _changes(page: Page, changes: Sequence[VersionChange]) -> None:
    for group in words.grouped(changes, lambda one: (one.change, one.before, one.after)):
        first, kernels = group[0], words.listed(one.kernel for one in group)
        verb = first.change.replace("_", " ") if len(group) == 1 else first.change.replace("s_", " ")
        pinned = f", which torch {first.torch} pins" if first.torch else ""
        rest = "" if first.fixes_run else "; the run as a whole does not pass there"
        page.line(
            f"{kernels} {verb} from {first.before} to {first.after}: use Triton {first.fix}{pinned}{rest}", label=HELP
        )


def draw_comparison(page: Page, found: Comparison) -> None:
    reported = found.reported_error or f"{found.reported_required} against {found.reported_available}"
    measured = f"{found.required} against {found.available}" if found.verdict == "fails" else found.verdict
    outcomes = {
        True: ("as reported", "green"),
        False: ("DIFFERS from the report", "bold red"),
        None: ("not measured", "yellow"),
    }
    page.blank()
    page.line(reported, label=("reported: ", "bold"))
    where = f"{measured} on {found.device} with Triton {found.triton}: "
    page.line(where, outcomes[found.matches], label=("measured: ", "bold"))
    if found.way_out:
        page.line(found.way_out, label=("way out:  ", "bold green"))
