"""Implements the commands, one function each. What only one of them needs is imported in it."""

import functools
import glob
import json
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import shmemdoctor
from shmemdoctor.cli.output import (
    Destination,
    Exit,
    exit_for,
    exit_of_check,
    files_named,
    files_of_scripts,
    files_read_by,
    require_sound_outputs,
    require_spared,
    saved_fixes,
)
from shmemdoctor.cli.parsing import case_names
from shmemdoctor.errors import UsageError, require_linux
from shmemdoctor.model import Report, Run
from shmemdoctor.options import choice_named, names_in
from shmemdoctor.project.settings import Script, Settings, chosen_settings, parse_sweep, swept
from shmemdoctor.report import FORMATS

_Case = Annotated[
    str, typer.Argument(metavar="CASE", help="As `shmemdoctor cases` lists it.", autocompletion=case_names)
]
_CudaFile = Annotated[
    Path, typer.Argument(metavar="FILE", help="A .cu, .ptx, .cubin, fatbin, shared library or Triton cache.")
]
_Log = Annotated[str, typer.Argument(metavar="[LOG]", help="A log, a notebook or a .gz. Default: standard input.")]
_Reports = Annotated[list[Path], typer.Argument(metavar="FILE.json...", help="As `--format json` wrote them.")]
_SCRIPT_HELP = "A script or a notebook, or after -- any command. Default: those of [tool.shmemdoctor]."
_Arguments = Annotated[
    list[str] | None, typer.Argument(metavar="[ARGS]...", help="Everything after SCRIPT goes to the script.")
]


def scan(*, destination: Destination, **flags: Any) -> Exit:
    """Measure every known failure on the common GPUs."""
    destination.spare(*_files_of(flags.get("cases")))
    diagnose = destination.view.verbose or destination.format != "text"
    report = destination.deliver(functools.partial(shmemdoctor.scan, diagnose=diagnose, **flags), is_live=True)
    outcomes = {expectation.outcome for expectation in report.expectations}
    return exit_for(failed="violated" in outcomes, complete=report.is_complete and "unchecked" not in outcomes)


def reproduce(case: _Case, *, destination: Destination, **flags: Any) -> Exit:
    """Show one known failure, its cause and its fix."""
    destination.spare(*_files_of(flags.get("cases")))
    report = destination.deliver(functools.partial(shmemdoctor.reproduce, case, **flags))
    return exit_for(failed=any(found.matches is False for found in report.reported), complete=report.is_complete)


def inspect(file: _CudaFile, *, destination: Destination, **flags: Any) -> Exit:
    """Show what each kernel of a CUDA file uses, and whether a launch fits."""
    destination.spare(file)
    report = shmemdoctor.inspect(file, **flags)
    destination.write_report(report)
    return exit_of_check(report)


def _files_of(cases: list[Path] | None) -> list[Path]:
    patterns = ("*.py", "case.toml", "*/*.py", "*/case.toml")
    return [path for folder in cases or () for pattern in patterns for path in folder.glob(pattern)]


def explain(log: _Log = "-", *, destination: Destination, cases: Sequence[Path] = ()) -> Exit:
    """Say what the errors in a log mean, and what to do next."""
    from shmemdoctor.report import explanation

    destination.spare(log)
    if log == "-" and sys.stdin.isatty():
        print(f"Paste the error, then press {'Ctrl-Z and Enter' if os.name == 'nt' else 'Ctrl-D'}.", file=sys.stderr)
    found = shmemdoctor.explain(sys.stdin.buffer if log == "-" else log, cases=cases)
    destination.write_listing(explanation.as_json, explanation.as_text, found)
    return Exit.OK if found.findings else Exit.INCOMPLETE


def report(files: _Reports, *, destination: Destination) -> Exit:
    """Merge saved reports, and write them in any format."""
    from shmemdoctor.analysis.merging import merged_reports
    from shmemdoctor.report.json_report import read_report

    if destination.format != "json":  # merging into one of the files loses nothing
        destination.spare(*files)
    merged = merged_reports([read_report(path) for path in files])
    destination.write_report(merged)
    return exit_for(failed=False, complete=merged.is_complete)


def cases(*, destination: Destination, cases: Sequence[Path] = ()) -> None:
    """List the known failures."""
    from shmemdoctor.known_cases.registry import load_cases
    from shmemdoctor.report import listings

    destination.write_listing(listings.cases_json, listings.cases_text, load_cases(cases))


def devices(*, destination: Destination) -> None:
    """List the GPUs and their limits."""
    from shmemdoctor.devices import COMMON, architectures, products
    from shmemdoctor.report import listings

    if destination.format == "json":
        destination.write(listings.devices_json(products(), architectures()))
    else:
        destination.write(listings.devices_text(products(), architectures(), COMMON, destination.view))


def env(*, destination: Destination) -> None:
    """Show this machine's GPUs and versions, and what works here."""
    from shmemdoctor.environment import survey
    from shmemdoctor.report import listings

    destination.write_listing(listings.environment_json, listings.environment_text, survey())


def cache(*, destination: Destination, clear: bool = False) -> None:
    """Show or clear the stored heals, measurements, Tritons and libraries."""
    from shmemdoctor.checking import packages
    from shmemdoctor.report import listings
    from shmemdoctor.store.cache import cache_folder

    if clear:
        packages.clear()
    destination.write_listing(listings.cache_json, listings.cache_text, str(cache_folder()), packages.contents())


def check(
    context: typer.Context,
    script: Annotated[str | None, typer.Argument(metavar="[SCRIPT]", help=_SCRIPT_HELP)] = None,
    arguments: _Arguments = None,
    *,
    module: bool = False,
    model: str | None = None,
    engines: Sequence[str] = (),
    dtype: str | None = None,
    trust_remote_code: bool = False,
    sweep: Sequence[str] = (),
    format_name: str,
    output: Path | None = None,
    **flags: Any,
) -> Exit:
    """Check every Triton launch of your script, notebook, command or model on any GPU."""
    from shmemdoctor.api import check_model, check_scripts
    from shmemdoctor.engines.preparation import Request

    settings = chosen_settings("--", **flags)
    is_command = context.meta["is_command"]
    given = None if script is None else Script(script, tuple(arguments or ()), module, is_command=is_command)
    configs: list[Path] = []
    if named := _model_named(model, given):
        if module or sweep:
            raise UsageError(f"{'-m' if module else '--sweep'} is for a script, and cannot be combined with a model")
        request = Request(named[0], names_in(engines), dtype, trust_remote_code, named[1])
        settings = replace(settings, scripts=())
        folder = os.path.expanduser(request.model)
        configs = [Path(folder), *map(Path, glob.glob(f"{glob.escape(folder)}/*config.json"))]
        work = functools.partial(check_model, request, settings)
    elif engines or dtype or trust_remote_code:
        raise UsageError("--engine, --dtype and --trust-remote-code are for a model: name one with --model")
    else:
        settings = replace(settings, scripts=swept(_scripts(given, settings, module=module), parse_sweep(sweep)))
        work = functools.partial(check_scripts, settings)
    require_sound_outputs(settings, [*files_of_scripts(settings), *configs])
    destination = Destination(format_name, output, FORMATS, verbose=settings.verbose)
    destination.spare(*configs)
    destination.spare(*files_read_by(settings), settings.write_baseline, settings.write_fixes, settings.write_patch)
    report = destination.deliver(work, is_useful_in_part=True, counts=_judge_of_failures(settings))
    if settings.write_fixes:
        print(saved_fixes(report, settings.write_fixes, retile=settings.retiles), file=sys.stderr)
    return exit_of_check(report)


def _model_named(model: str | None, given: Script | None) -> tuple[str, tuple[str, ...]] | None:
    """Returns the model and the engine's flags. A model may also stand in a script's place."""
    from shmemdoctor.engines.fetching import looks_like_a_model

    if given is None:
        return None if model is None else (model, ())
    if model is not None:
        if not (given.is_command and given.target.startswith("-")):
            raise UsageError(f"--model takes no script or command, such as {given.target}; an engine's flags follow --")
        return model, (given.target, *given.arguments)
    if given.is_module or given.is_command or not looks_like_a_model(given.target):
        return None
    if given.arguments[:1] not in ((), ("--",)):
        before = sys.argv[1 : -len(given.arguments) - 1]
        command = shlex.join(["shmemdoctor", *before, "--model", given.target, *given.arguments])
        raise UsageError(f"{given.target} is no script; if it is a model: {command}")
    return given.target, given.arguments[1:]


def _scripts(given: Script | None, settings: Settings, *, module: bool) -> Sequence[Script]:
    if given:
        return [given]
    if module:
        raise UsageError("-m needs the name of a module")
    if not settings.scripts:
        where = settings.file or "pyproject.toml"
        raise UsageError(
            f"name a SCRIPT or a command after --, or a --model, or list 'scripts' under [tool.shmemdoctor] in {where}"
        )
    return settings.scripts


def _judge_of_failures(settings: Settings) -> Callable[[Run], bool]:
    """Returns what tells, before the report is there, whether neither `ignore` nor the baseline excuses a failure."""
    from shmemdoctor.checking.programs import described, subjects_of
    from shmemdoctor.project.rulings import counts_at_once
    from shmemdoctor.store.baseline import read_baseline

    @functools.cache  # at the first failure, so that the check itself refuses what is wrong with them
    def read() -> tuple[Any, Any]:
        return subjects_of(settings.scripts), read_baseline(settings.baseline) if settings.baseline else None

    def counts(run: Run) -> bool:
        subjects, baseline = read()
        report = Report((run,))
        return counts_at_once(described(report, subjects) if subjects else report, settings, baseline)

    return (lambda _: False) if settings.write_baseline else counts


def run(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A script, or after -- any command.")],
    arguments: _Arguments = None,
    *,
    module: bool = False,
    fixes: Path | None = None,
    heal: bool = False,
    write_fixes: Path | None = None,
    prefer: str | None = None,
    always: Sequence[str] = (),
    device: str | None = None,
) -> None:
    """Run your command on the real GPU, and heal each kernel that overflows."""
    from shmemdoctor.checking.programs import program_for
    from shmemdoctor.running.reach import tell_if_out_of_reach
    from shmemdoctor.store.fixes import read_fixes, start_fixes
    from shmemdoctor.system.starting import become
    from shmemdoctor.system.startup import sitecustomize as hook

    if device:
        require_linux("--device")
    if fixes and read_fixes(fixes).edits:
        require_linux("a fixes file with edits")
    if write_fixes and fixes and not heal:
        raise UsageError("--write-fixes keeps heals, and with --fixes nothing is healed unless you add --heal")
    program = program_for(script, arguments or (), module=module, command=context.meta["is_command"])
    if program.kind == "notebook":
        raise UsageError(f"{script} is a notebook: call `shmemdoctor.heal()` in its first cell instead")
    require_spared("--write-fixes", write_fixes, files_named((script, *program.arguments)))
    settings = {
        **_devices(device),
        "heals": heal or not fixes,
        "prefer": choice_named(prefer),
        "always": names_in(always),
    }
    if write_fixes:
        start_fixes(write_fixes)
    settings |= {name: path and str(path.absolute()) for name, path in (("fixes", fixes), ("write_fixes", write_fixes))}
    python = [sys.executable, "-m", script] if module else [sys.executable, "--", script]
    command = [*([program.target] if program.kind == "command" else python), *program.arguments]
    variables = hook.variables(os.environ, lends=bool(fixes or write_fixes or device))
    os.environ.update({**variables, hook.RUN: json.dumps(settings)})
    if program.kind == "command":
        flags = {"--fixes": fixes, "--write-fixes": write_fixes, "--prefer": prefer, "--device": device}
        tell_if_out_of_reach([script, *(arguments or ())], settings["always"], [name for name in flags if flags[name]])
    try:
        become(command)  # so its input, output, signals and exit code are its own
    except OSError as error:
        raise UsageError(f"{script} cannot be started: {error.strerror}") from None


def _devices(name: str | None) -> dict[str, Any]:
    if name is None:
        return {"device": None, "host": None}
    from shmemdoctor.checking.machine import Placement
    from shmemdoctor.checking.progress import Progress
    from shmemdoctor.model.codec import encode

    placement = Placement(name, True, Progress(), flag="--device")
    if len(placement.asked) != 1:
        raise UsageError(f"a command runs as one GPU, and {name!r} names {len(placement.asked)}")
    device, host = placement.asked[0], placement.host(placement.asked[0])
    return {"device": None if device == host else encode(device), "host": encode(host)}
