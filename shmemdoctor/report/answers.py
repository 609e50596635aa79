"""Words the answer for a model: a table of engines by GPUs, the reasons, what was covered, and the command to paste."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shmemdoctor.model import Answer, Coverage, Launch, Report, Run
from shmemdoctor.model.launch import grouped
from shmemdoctor.report import words
from shmemdoctor.report.page import HELP, NOTE, STYLES, Page, Part

_CELLS: dict[Answer, tuple[str, str]] = {
    "runs": ("runs", STYLES["fits"]),
    "runs_healed": ("runs with `run`", "bold cyan"),
    "does_not_run": ("does not run", STYLES["fails"]),
    "not_known": ("not known", STYLES["incomplete"]),
}
_MOST_NAMED = 3


@dataclass(frozen=True)
class _Entry:
    run: Run
    coverage: Coverage
    answer: Answer

    @property
    def needs_heals(self) -> bool:
        return self.answer != "does_not_run" and any(launch.stops_a_plain_start for launch in self.run.launches)

    @property
    def is_too_large(self) -> bool:
        memory = self.coverage.gpu_memory * self.coverage.gpus
        return self.answer != "does_not_run" and (self.coverage.weights or 0) > memory > 0


def _entries(runs: Sequence[Run]) -> list[_Entry]:
    return [_Entry(run, run.coverage, run.answer) for run in runs if run.coverage and run.answer]


def draw(page: Page, report: Report) -> None:
    for group in grouped(_entries(report.runs), lambda entry: (entry.coverage.model, entry.run.triton)):
        columns = grouped(group, lambda entry: entry.run.subject)
        page.paragraph((group[0].coverage.model, "bold"), _depth_text(group[0].coverage))
        _draw_table(page, columns)
        _draw_sizes(page, group)
        for column in columns:
            _draw_engine(page, column)


def _depth_text(coverage: Coverage) -> str:
    if coverage.kept_layers == coverage.layers:
        return ", with all of its layers"
    return f", checked on {coverage.kept_layers} of its {coverage.layers} layers, which hold every kind"


def _draw_table(page: Page, columns: Sequence[Sequence[_Entry]]) -> None:
    letters: dict[str, str] = {}

    def cell(entry: _Entry | None) -> Part:
        if entry is None:
            return "-", "dim"
        text, style = _CELLS[entry.answer]
        if reason := reason_for(entry.run):
            letter = letters.setdefault(reason, chr(ord("a") + len(letters) % 26) * (1 + len(letters) // 26))
            text += f" ({letter})"
        return f"{text}{'*' if entry.is_too_large else ''}", style

    by_device = [{entry.run.device.label: entry for entry in column} for column in columns]
    devices = {label: entry.run.device.name for column in by_device for label, entry in column.items()}
    rows = [[name, *(cell(column.get(label)) for column in by_device)] for label, name in devices.items()]
    page.blank()
    page.table(["GPU", *(_title(column[0].coverage) for column in columns)], rows, indent=2)
    page.blank()
    for reason, letter in letters.items():
        page.line(reason, indent=2, label=f"({letter}) ")


def _title(coverage: Coverage) -> str:
    return f"{coverage.engine} {coverage.version}".strip()


def reason_for(run: Run) -> str:
    if run.coverage and run.coverage.refusal:
        return f"{run.coverage.engine} refuses it: {run.coverage.refusal}"
    failures = [launch for launch in run.launches if launch.stops_a_plain_start]
    deciding = [launch for launch in failures if not launch.heal] or failures
    reasons = list(_failure_texts(deciding, run)) if deciding else []
    if run.answer == "not_known":
        unmeasured = (f"{launch.kernel} could not be measured" for launch in run.launches if launch.is_unmeasured)
        doubt, *others = [*(gap.message for gap in run.gaps), *unmeasured]
        doubt += f" (and {words.count(len(others), 'more gap')})" if others else ""
        reasons.append(f"`run` heals that, but {doubt}" if deciding and deciding[0].heal else doubt)
    return "; ".join(reasons)


def _failure_texts(launches: Sequence[Launch], run: Run) -> Iterator[str]:
    first = launches[0]
    is_healed_by_a_file = first.verdict == "fits"
    yield f"{first.kernel} needs its heal" if is_healed_by_a_file else words.headline(first, [run.device])
    if first.unhealed:
        yield f"`run` cannot heal it, because {first.unhealed}"
    elif first.remedy and not first.heal:
        yield first.remedy
    elif not run.exhaustive:
        yield "--quick looks for no heal"
    if others := list(dict.fromkeys(launch.kernel for launch in launches if launch.kernel != first.kernel)):
        named = words.listed(others) if len(others) <= _MOST_NAMED else words.count(len(others), "other kernel")
        yield f"{named} {'fail' if others[1:] else 'fails'} too"


def brief(run: Run) -> str:
    """Returns the answer for one engine and GPU, in a few plain lines."""
    lines = [f"{run.subject} on {run.device.name}: {_CELLS[run.answer or 'not_known'][0]}"]
    lines += _size_texts(_entries([run]))
    return "\n".join([*lines, *(f"{label}: {text}" for label, text in _coverage_lines([run]))])


def _draw_sizes(page: Page, entries: Sequence[_Entry]) -> None:
    for text in _size_texts(entries):
        page.line((text, "bold"), indent=2, label="*   ")
    if all(entry.coverage.weights is None for entry in entries):
        page.line("whether the weights fit the GPU's memory is not known", indent=2, label=NOTE)


def _size_texts(entries: Sequence[_Entry]) -> Iterator[str]:
    too_large = (entry for entry in entries if entry.is_too_large)
    for alike in grouped(too_large, lambda entry: (entry.coverage.weights, entry.coverage.gpus)):
        coverage = alike[0].coverage
        times = f"{coverage.gpus}×" if coverage.gpus > 1 else ""
        cards = words.listed(f"{times}{one.run.device.name} ({_gib(one.coverage.gpu_memory)})" for one in alike)
        text = f"The whole model's weights take about {_gib(coverage.weights or 0)}, and do not fit the memory of "
        yield f"{text}{cards}. It needs more GPUs, quantization or offloading there."


def _gib(size: int) -> str:
    return f"{size / 2**30:.{0 if size >= 10 << 30 else 1}f} GiB"


def _draw_engine(page: Page, entries: Sequence[_Entry]) -> None:
    lines = list(_coverage_lines([entry.run for entry in entries]))
    if lines:
        page.paragraph((_title(entries[0].coverage), "bold"))
    for label, text in lines:
        page.line(text, indent=2, label=(f"{label}: ", "bold"))
    healed = [entry.run for entry in entries if entry.needs_heals]
    plain = [entry.run for entry in entries if entry.answer == "runs"]
    if healed:
        heals = (launch for run in healed for launch in run.launches if launch.heal and launch.heal.is_caught)
        always = "".join(f"--always {shlex.quote(name)} " for name in dict.fromkeys(one.healed_as for one in heals))
        page.line(f"on {words.run_names(healed)}:", indent=2, label=("start it ", HELP[1]))
        page.verbatim("    ", (f"shmemdoctor run {always}-- {words.command_text(healed[0])}", "bold cyan"))
    if plain:
        page.line(f"on {words.run_names(plain)}:", indent=2, label=("start it ", HELP[1]))
        page.verbatim("    ", (words.command_text(plain[0]), "cyan"))


def _coverage_lines(runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    """Yields what was covered and what was skipped. Steps that hold for the same GPUs share a line."""
    for label in ("covered", "skipped"):
        where: dict[str, list[Run]] = {}
        for run in runs:
            for step in getattr(run.coverage, label, ()):
                where.setdefault(step, []).append(run)
        for alike in grouped(where.items(), lambda pair: words.run_names(pair[1])):
            some = f"on {words.run_names(alike[0][1])}, " if len(alike[0][1]) < len(runs) else ""
            steps = [step for step, _ in alike]
            yield from ((label, some + text) for text in (steps if label == "skipped" else [_joined(steps)]))


def _joined(steps: Sequence[str]) -> str:
    """Says `prefill of 7 tokens and 2048 tokens`, and not `prefill of` twice."""
    groups = grouped((step.partition(" of ") for step in steps), lambda parts: parts[:2])
    return "; ".join(f"{group[0][0]}{group[0][1]}{words.listed(parts[2] for parts in group)}" for group in groups)
