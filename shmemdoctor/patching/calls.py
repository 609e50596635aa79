"""Makes a launch choose its setting and its grid by the GPU that it runs on."""

import ast
import re
from collections.abc import Iterator, Sequence

from shmemdoctor.analysis.answers import Answer, weight_of
from shmemdoctor.model import Device, Fix, Launch
from shmemdoctor.patching.conditions import HELPERS, device_tests, launch_tests
from shmemdoctor.patching.files import SourceFile, Splice, UnpatchableError
from shmemdoctor.patching.grids import regridded
from shmemdoctor.patching.sites import Site

_LONGEST_LINE = 120


def passed_by(fix: Fix | None) -> dict[str, object]:
    """Returns the changes that the call has to make."""
    turns = fix.wiring.turns if fix and fix.wiring else ()
    return {turn.knob: fix.setting[turn.knob] for turn in turns if fix and turn.origin == "call"}


def chosen_by_gpu(site: Site, answers: Sequence[Answer]) -> tuple[list[Splice], list[Answer]]:
    """Returns the edits, and the answers that they give."""
    fixes = [one.launch.fix for one in answers if one.launch.fix]
    knobs = dict.fromkeys(knob for fix in fixes for knob in passed_by(fix))
    names = {knob: site.fresh(knob.lower()) for knob in knobs if knob in site.given}
    options = site.fresh("options") if knobs.keys() - names.keys() else None
    lines = [f"{names[knob]} = {ast.unparse(site.given[knob])}" for knob in names] + [f"{options} = {{}}"] * bool(
        options
    )
    branches = list(_branches(site, answers))
    for number, (tests, group) in enumerate(branches):
        changes = passed_by(group[0].launch.fix)
        body = [f"{names[knob]} = {value}" for knob, value in changes.items() if knob in names]
        others = ", ".join(f'"{knob}": {value}' for knob, value in changes.items() if knob not in names)
        body += [f"{options} = {{{others}}}"] if others else []
        lines += _branch(site, "elif" if number else "if", tests, [whom_for([one.device for one in group]), *body])
    splices = [site.file.replacing(site.given[knob], name) for knob, name in names.items()]
    splices += [_with_options(site, options)] if options else []
    turns = [turn for fix in fixes if fix.wiring for turn in fix.wiring.turns if turn.axes]
    if turns:
        edits, before = regridded(site, {turn.knob: turn.axes for turn in turns}, names)
        splices, lines = splices + edits, lines + before
    return [*splices, site.file.above(site.statement, lines)], [one for _, group in branches for one in group]


def helpers_for(file: SourceFile, sites: Sequence[Site], splices: Sequence[Splice]) -> list[Splice]:
    """Returns the functions that the edits call, unless an earlier patch has put them there."""
    called = (name for name in HELPERS if any(name in splice.text for splice in splices))
    texts = [HELPERS[name] for name in called if f"def {name}(" not in file.text]
    if not texts:
        return []
    text = "\n\n\n".join(texts)
    return [file.above(min((site.top for site in sites), key=file.span), [*text.split("\n"), "", ""])]


def whom_for(devices: Sequence[Device]) -> str:
    names = ", ".join(dict.fromkeys(re.sub(r"[^\w .#+-]", "", device.name, flags=re.ASCII) for device in devices))
    return f"For {names}."


def _branches(site: Site, answers: Sequence[Answer]) -> Iterator[tuple[list[str], list[Answer]]]:
    failing = [one.launch for one in answers if passed_by(one.launch.fix)]
    by_dtype = len({one.launch.dtypes[:1] for one in answers}) > 1
    kinds: dict[tuple[str, ...], dict[tuple[str, int], Launch]] = {}
    devices: dict[tuple[str, ...], list[Device]] = {}
    for answer in sorted(answers, key=lambda one: weight_of(one.launch)):
        tests = tuple(launch_tests(site, answer.launch, failing, by_dtype=by_dtype))
        deciding, kind = kinds.setdefault(tests, {}), (answer.device.arch, answer.device.shared_memory)
        if kind in deciding and passed_by(deciding[kind].fix) not in ({}, passed_by(answer.launch.fix)):
            raise UnpatchableError("its line makes launches that need different settings, and cannot tell them apart")
        deciding[kind] = answer.launch
        devices.setdefault(tests, []).append(answer.device)
    for tests, deciding in kinds.items():
        launches = {device: deciding[device.arch, device.shared_memory] for device in devices[tests]}
        choices = {device: str(passed_by(one.fix) or "") or None for device, one in launches.items()}
        for test, group in device_tests(choices):
            yield [test, *tests], [Answer(device, launches[device]) for device in group]


def _branch(site: Site, keyword: str, tests: Sequence[str], body: Sequence[str]) -> list[str]:
    indent = site.file.indent_of(site.statement) or ""
    step = "\t" if "\t" in (indent or site.file.text) else "    "
    head = [f"{keyword} {' and '.join(tests)}:"]
    if len(indent + head[0]) > _LONGEST_LINE:
        head = [f"{keyword} (", f"{step}{tests[0]}", *(f"{step}and {test}" for test in tests[1:]), "):"]
    return [*head, f"{step}# {body[0]}", *(f"{step}{line}" for line in body[1:])]


def _with_options(site: Site, options: str) -> Splice:
    """These are passed only where they are chosen, since Triton's defaults differ between GPUs."""
    if site.spread:
        return site.file.replacing(site.spread[0], f"{{**{site.again(site.spread[0])}, **{options}}}")
    last = max((*site.call.args, *site.call.keywords), key=site.file.span)
    end, closing = site.file.span(last)[1], site.file.span(site.call)[1] - 1
    between, indent = site.file.text[end:closing], site.file.indent_of(last)
    if ")" in re.sub("#.*", "", between):
        raise UnpatchableError("its last argument is in brackets of its own")
    if indent is not None and between.lstrip().startswith(",") and "\n" in between:
        return Splice(at := site.file.line_start(site.call.end_lineno), at, f"{indent}**{options},\n")
    return Splice(end, end, f", **{options}")
