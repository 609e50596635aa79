"""Sums a report up: what it, each run and each test came to, what that does not cover, and its sections."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from shmemdoctor.languages import abilities_of
from shmemdoctor.model import Launch, Notice, Report, Run, Sandbox, SuiteItem
from shmemdoctor.model.launch import grouped
from shmemdoctor.report import advice, matrix, words
from shmemdoctor.report.findings import Finding, findings_of
from shmemdoctor.report.matrix import Matrix
from shmemdoctor.report.words import count, listed

_MOST_PATHS, _LONGEST_PATH, _MOST_KERNELS = 4, 48, 3

Status = Literal["fails", "incomplete", "excused", "fits", "no_launch", "skipped"]
_PHRASES: dict[Status, str] = {
    "fits": "fit",
    "fails": "failed",
    "excused": "excused",
    "incomplete": "incomplete",
    "no_launch": "without a launch",
    "skipped": "skipped",
}
_ANSWERS = {
    "runs": "runs",
    "runs_healed": "runs if it is healed",
    "does_not_run": "does not run",
    "not_known": "is not known to run",
}


def outcome(report: Report) -> tuple[str, str]:
    """Returns the whole report in a word, and in a line that holds nothing of the user's."""
    launches = [launch for run in report.runs for launch in run.launches]
    phrases = {"known": "known", "ignored": "ignored", "new": "new", "grown": "grown", "tight": "without headroom"}
    rulings: Counter[str] = Counter(
        one.ruling.outcome for one in launches if one.ruling and (one.verdict != "fits" or one.is_failure)
    )
    detail = ", ".join(f"{rulings[name]} {phrase}" for name, phrase in phrases.items() if rulings[name])
    detail = f" ({detail})" if detail else ""
    devices = len({run.device.label for run in report.runs})
    stopped = next((f"; {_stop_of(run)}" for run in report.runs if run.stopped_when_quiet), "")
    if answers := Counter(run.answer for run in report.runs if run.answer):
        parts = (f"{_ANSWERS[answer]} in {number}" for answer, number in answers.most_common())
        word = "fails" if report.has_failure else "passes" if report.is_complete else "incomplete"
        return word, f"the model {listed(parts)} of {count(len(report.runs), 'check')}{detail}"
    if report.has_failure:
        failing = [launch for launch in launches if launch.is_failure]
        where = len({run.device.label for run in report.runs if run.has_failure})
        kernels = len({launch.kernel for launch in failing})
        rest = "" if report.is_complete else "; not everything could be checked"
        what = f"{count(kernels, 'kernel')} {'fails' if kernels == 1 else 'fail'}"
        return "fails", f"{what} on {where} of {count(devices, 'device')}{detail}{stopped}{rest}"
    if not report.is_complete:
        return "incomplete", f"not everything could be checked{detail}{stopped}"
    fitting = "static shared memory fits" if launches and all(map(_is_static, launches)) else "every launch fits"
    what = "no new failure" if detail else fitting
    applicable = len({run.device.label for run in report.runs if run.launches})
    partly = "" if all(run.exhaustive for run in report.runs) else ", as far as --quick measures"
    return "passes", f"{what} on {count(applicable, 'device')}{detail}{partly}{stopped}"


def _stop_of(run: Run) -> str:
    return f"the program was stopped after {run.stopped_when_quiet:g} s with no new launch"


def _is_static(launch: Launch) -> bool:
    """A file does not say how its kernels are launched."""
    return launch.usage is not None and not launch.configs[0].setting


def tally(run: Run) -> str:
    """Returns what a run came to, in a line."""
    if run.verdict == "not_applicable":
        return "CUDA C++ does not run there"
    total = len(run.launches)
    states = {"fails": "cannot fit", "broken": "cannot be compiled", "incomplete": "could not be measured"}
    verdicts: Counter[str] = Counter(launch.verdict for launch in run.launches)
    is_static = total > 0 and all(map(_is_static, run.launches))
    noun = "kernel" if is_static else "launch"
    parts = [
        f"the one {noun} {phrase}" if total == 1 else f"{verdicts[verdict]} of {count(total, noun)} {phrase}"
        for verdict, phrase in states.items()
        if verdicts[verdict]
    ]
    if not parts and total:
        which = f"the one {noun}" if total == 1 else f"all {count(total, noun)}"
        which += " seen" if run.gaps or run.stopped_when_quiet else ""
        static = f"the static shared memory of {which} fits; no launch was judged"
        parts.append(static if is_static else f"{which} {'fits' if total == 1 else 'fit'}")
    if run.coverage and run.coverage.refusal:
        parts.append(f"{run.coverage.engine} refuses the model")
    elif run.verdict == "fits" and not total:
        parts.append("it launches only kernels that were built with torch or the engine")
    configs = [config for launch in run.launches if launch.verdict == "fits" for config in launch.configs]
    if skipped := sum(config.fits is False for config in configs):
        parts.append(f"the autotuner skips {count(skipped, 'config')}")
    if run.stopped_when_quiet:
        parts.append(_stop_of(run))
    if run.gaps:
        parts.append(count(len(run.gaps), "gap"))
    return "; ".join(parts)


def _compilers(runs: Sequence[Run]) -> str:
    """Names the compilers: also Triton, unless every launch is in a language that does without it."""
    launches = [launch for run in runs for launch in run.launches]
    names = [f"{abilities_of(one.language).title} {one.version}" for one in launches if one.version]
    if not names or any(abilities_of(one.language).compiles_with_triton for one in launches):
        names.insert(0, f"Triton {listed(run.triton for run in runs if run.triton)}")
    return listed(names)


def caveats(report: Report) -> list[str]:
    notes, is_of_models = [], bool(report.runs) and all(run.coverage for run in report.runs)
    executed = [run for run in report.runs if run.executed]
    if any(run.triton for run in report.runs):
        ran = f"executed for {words.run_names(executed)} only" if executed else "nothing ran on a GPU"
        ran = "executed on a GPU" if len(executed) == len(report.runs) else ran
        notes.append(f"Measured with the compiler of {_compilers(report.runs)}; {ran}.")
    for runs in grouped((run for run in executed if run.executed_on != run.device.name), lambda run: run.executed_on):
        card, names = runs[0].executed_on, words.run_names(runs)
        notes.append(f"The code for {names} ran on the local {card}, under that limit: timings are the {card}'s.")
    launches = [launch for run in report.runs for launch in run.launches]
    notes += _unchecked_notes([launch for launch in launches if launch.unchecked])
    # What an engine writes is none of the user's results.
    notes += _sandbox_notes([run.sandbox for run in report.runs if run.sandbox], lists_paths=not is_of_models)
    if is_of_models:
        notes.append("Not measured: torch's own kernels, and the memory that activations and caches take.")
    if any(run.tests for run in report.runs):
        notes.append("Only resources were checked: this says nothing of whether the tests' results are right.")
    # An autotuner would compile these to the end, though their launch has passed on another config.
    passed = (one for one in launches if one.verdict == "fits" and abilities_of(one.language).compiles_with_triton)
    unbuilt = sum(config.measured == "allocation" for launch in passed for config in launch.configs)
    if not all(run.exhaustive for run in report.runs):
        notes.append(
            "--quick stopped at each launch's first fit and compiled no binary. It cannot rule out a config that "
            "crashes the compiler, or a kernel that fails late in compilation."
        )
    elif unbuilt:
        others = count(unbuilt, "other config")
        notes.append(f"Not checked: whether {others} would crash the compiler at a later stage. --confirm shows that.")
    return notes


def _unchecked_notes(launches: Sequence[Launch]) -> Iterator[str]:
    for alike in grouped(launches, lambda launch: (launch.language, launch.unchecked)):
        limits = listed(resource.replace("_", " ") for resource in alike[0].unchecked)
        kernels = list(dict.fromkeys(launch.kernel for launch in alike))
        which = listed(kernels) if len(kernels) <= _MOST_KERNELS else count(len(kernels), "kernel")
        yield f"Not checked, since {abilities_of(alike[0].language).title} gave no figure: the {limits} of {which}."


def _sandbox_notes(sandboxes: Sequence[Sandbox], *, lists_paths: bool) -> Iterator[str]:
    paths = list(dict.fromkeys(path for sandbox in sandboxes for path in sandbox.discarded))
    if paths and lists_paths:
        shown = sorted(paths, key=lambda path: len(path) > _LONGEST_PATH)[:_MOST_PATHS]  # long ones are of caches
        others = max(len(paths), *(sandbox.discarded_count for sandbox in sandboxes)) - len(shown)
        names = [_shortened(path) for path in shown]
        if others:
            names.append(count(others, "other path"))
        yield f"The sandbox discarded the changes to {listed(names)}."
    protections = {sandbox.protection for sandbox in sandboxes}
    if "no_wall" in protections:
        yield "This kernel has no Landlock, so the sandbox redirected writes with no wall behind it."
    if "off" in protections:
        yield "There was no sandbox: what the program wrote or sent is real, though its values may be made up."


def _shortened(path: str) -> str:
    if len(path) <= _LONGEST_PATH:
        return path
    folder = path[:_LONGEST_PATH].rpartition("/")[0]
    return f"{folder}/…" if folder else f"{path[:_LONGEST_PATH]}…"


@dataclass(frozen=True)
class ItemOutcome:
    item: SuiteItem
    status: Status
    reasons: tuple[str, ...]


def outcomes_of(run: Run) -> Iterator[ItemOutcome]:
    launches: dict[str, list[Launch]] = defaultdict(list)
    gaps: dict[str, list[Notice]] = defaultdict(list)
    for launch in run.launches:
        for test in launch.tests:
            launches[test].append(launch)
    for gap in run.gaps:
        for test in [item.id for item in run.tests] if gap.code == "no-target" else gap.tests:
            gaps[test].append(gap)
    expecting = {test for warning in run.warnings if warning.code == "handled-overflow" for test in warning.tests}
    for item in run.tests:
        own = launches[item.id]
        reasons = [advice.brief(launch, [run.device]) for launch in own if launch.is_failure or launch.is_unmeasured]
        reasons += [f"gap[{gap.code}] on {run.device.name}: {words.short_site(str(gap))}" for gap in gaps[item.id]]
        if item.end == "stopped" and item.detail:
            reasons.append(item.detail)
        status = status_of(own)
        if status != "fails" and (gaps[item.id] or item.end == "stopped"):
            status = "incomplete"
        elif status not in ("fails", "incomplete") and item.end == "skipped":
            status = "skipped"
        elif status == "no_launch" and item.id in expecting:
            status = "excused"
        yield ItemOutcome(item, status, tuple(reasons))


def status_of(launches: Sequence[Launch]) -> Status:
    if any(launch.is_failure for launch in launches):
        return "fails"
    if any(launch.is_unmeasured for launch in launches):
        return "incomplete"
    if any(launch.verdict != "fits" for launch in launches):
        return "excused"
    return "fits" if launches else "no_launch"


def _tally_with_tests(run: Run) -> str:
    if not run.tests:
        return tally(run)
    counts = Counter(outcome.status for outcome in outcomes_of(run))
    parts = (f"{counts[status]} {phrase}" for status, phrase in _PHRASES.items() if counts[status])
    return f"{tally(run)}; tests: {', '.join(parts)}"


@dataclass(frozen=True)
class Section:
    """Describes one subject with one Triton, on all its devices."""

    runs: list[Run]
    findings: list[Finding]
    excused: list[Finding]
    verbose: bool

    @property
    def matrix(self) -> Matrix:
        return matrix.by_kernel(self.runs, verbose=self.verbose)

    @property
    def overview(self) -> list[Finding]:
        """Returns the failures, where there are enough for a list of them to help."""
        failures = [one for one in self.findings if one.launch.verdict in ("fails", "broken")]
        return failures if len(failures) > 1 else []

    @property
    def is_of_model(self) -> bool:
        return self.runs[0].coverage is not None

    @property
    def subject(self) -> str:
        return self.runs[0].subject

    @property
    def compiler(self) -> str:
        return f" with {_compilers(self.runs)}" if self.runs[0].triton else ""

    @property
    def verdicts(self) -> list[tuple[str, str]]:
        """Returns each verdict with the devices that have it, and their tally."""
        groups = grouped(self.runs, lambda run: (run.verdict, _tally_with_tests(run)))
        return [(runs[0].verdict, f"{words.run_names(runs)}: {_tally_with_tests(runs[0])}") for runs in groups]


def sections_of(report: Report, *, verbose: bool = False, all_launches: bool = False) -> list[Section]:
    sections = []
    for runs in grouped(report.runs, lambda run: (run.subject, run.triton)):
        portable = [one for one in report.portable if (one.subject, one.triton) == (runs[0].subject, runs[0].triton)]
        findings = findings_of(runs, portable, all_launches=verbose or all_launches)
        shown = [one for one in findings if verbose or not one.launch.is_excused]
        excused = [one for one in findings if not verbose and one.launch.is_excused]
        sections.append(Section(runs, shown, excused, verbose))
    return sections


def by_triton(runs: Sequence[Run]) -> list[tuple[str | None, list[Run]]]:
    """Groups the runs by Triton version, with a title for each group where there are several."""
    if len({run.triton for run in runs} - {None}) < 2:
        return [(None, list(runs))] if runs else []
    groups = grouped(runs, lambda run: run.triton)
    return [(f"Triton {group[0].triton}" if group[0].triton else "CUDA C++", group) for group in groups]


def overviews_of(report: Report) -> list[tuple[str, Matrix]]:
    """Returns titled tables of subjects by devices, for the cases of a scan or the values of a sweep."""
    if report.command == "scan":
        return [(title or "Cases", matrix.by_subject(runs)) for title, runs in by_triton(report.runs)]
    groups = grouped((run for run in report.runs if run.sweep), lambda run: (run.program, run.triton))
    return [(f"Sweep of {runs[0].program} with Triton {runs[0].triton}", matrix.by_sweep(runs)) for runs in groups]
