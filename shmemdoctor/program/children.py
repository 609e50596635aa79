"""Brings the processes that a program starts into the check: a fork as it is, and a new Python through the hook."""

import contextlib
import json
import multiprocessing.process
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shmemdoctor._version import __version__
from shmemdoctor.examination.context import Context
from shmemdoctor.model.codec import encode
from shmemdoctor.program import gpu_tools
from shmemdoctor.program.rounds import Round
from shmemdoctor.program.script import Trace
from shmemdoctor.sandbox.process_calls import ELSEWHERE
from shmemdoctor.system import debug, processes
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.system.startup import sitecustomize as hook


@dataclass(frozen=True)
class Ticket:
    """Holds what a new process needs to join a round."""

    version: str
    probe: str
    """This is the folder that holds the plan."""
    task: int
    root: str
    wanted: dict[str, str]
    is_last: bool
    firsts: str
    debug_variables: dict[str, str]
    """The program may start a child without these, whose log would be lost, or would pass for its output."""


def invite(context: Context, round_: Round) -> None:
    """Makes every Python below this process load the hook."""
    place = context.plan.folder, context.channel.task, context.sites.root
    logging = {name: os.environ[name] for name in (debug.SWITCH, debug.FILE) if name in os.environ}
    ticket = Ticket(__version__, *place, round_.wanted, round_.is_last, str(round_.firsts.folder), logging)
    (round_.folder / "ticket").write_text(json.dumps(encode(ticket)))
    if context.task.host != context.device:
        gpu_tools.install(round_.folder, context.device, context.gpus)
    if context.task.host is None:
        gpu_tools.install_driver(round_.folder, context.gpus)
    os.environ.pop("RAY_ADDRESS", None)  # so `ray.init()` starts workers of its own, which are watched
    os.environ.update(_variables(context, round_, os.environ), PYTHONUNBUFFERED="1")
    hook.note_ends(str(round_.folder))
    hook.note_clusters(str(round_.folder))


def join(context: Context, round_: Round) -> Trace:
    """Enters this child in the round, so that its death is noticed."""
    context.scope.pid = pid = os.getpid()
    trace = Trace(round_.folder, context.sites, pid)
    trace.arm()
    site = os.environ.get(hook.SITE) or "the command"
    debug.log("start", f"a child of process {os.getppid()} joins {context.task.name}, from {site}")
    round_.journal("members").append(pid, os.getpgrp(), os.environ.get(hook.SITE), context.scope.test)
    return trace


def look_at_command(context: Context, round_: Round, words: list[str], site: str | None) -> None:
    """Leaves a gap for a command whose GPU work the hook cannot reach."""
    program = next(filter(_is_cuda_program, words[:8]), None)
    if program:
        report_unwatched(context, f"{os.path.basename(program)} is a CUDA program", site)
    elif words and os.path.basename(words[0]) in ELSEWHERE:
        report_elsewhere(context, os.path.basename(words[0]), site)
    elif tool := next((word for word in words if _answers_for_this_machine(context, word)), None):
        context.unanswered(tool, site)


def _is_cuda_program(word: str) -> bool:
    path = shutil.which(word)
    return path is not None and gpu_tools.holds_kernels(path)


def _answers_for_this_machine(context: Context, word: str) -> bool:
    """The sandbox puts a stand-in in the usual places, and hides the other vendor's tools."""
    name = os.path.basename(word)
    if name not in gpu_tools.NAMES or context.task.host == context.device:
        return False
    if name not in gpu_tools.names_for(context.device):
        return bool(shutil.which(word))
    stand_in, path = shutil.which(name), shutil.which(word)
    return not (stand_in and path and os.path.samefile(path, stand_in))


def report_unwatched(context: Context, what: str, site: str | None, advice: str | None = None) -> None:
    message = f"{what}, and its GPU work cannot be seen"
    context.gap("child-process", message, site, advice or "check that work by a command of its own")


def report_elsewhere(context: Context, name: str, site: str | None) -> None:
    """The sandbox names those that it does not start."""
    options = context.options
    if name in ELSEWHERE and (options.allow_network or not options.sandbox or not shutil.which(name)):
        report_unwatched(context, f"{name} starts a process elsewhere", site, "run shmemdoctor there")


class Children:
    def __init__(self, context: Context, round_: Round) -> None:
        self._context, self._round = context, round_
        self._parent = 0

    def install(self, patches: Monkeypatches) -> None:
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)
        patches.wrap(subprocess.Popen, "__init__", self._popen)
        patches.wrap(multiprocessing.process.BaseProcess, "start", self._start)
        patches.wrap(os, "system", self._system)

    def _before_fork(self) -> None:
        self._parent = os.getpid()

    def _after_fork(self) -> None:
        if self._parent == self._context.scope.pid and not processes.is_forking():
            self._round.enter_fork()
            join(self._context, self._round)

    def _start(self, start: Any, process: Any) -> Any:
        self._announce(())
        return start(process)

    def _system(self, system: Any, command: Any) -> Any:
        self._announce(command)
        return system(command)

    def _popen(self, start: Any, popen: Any, args: Any, *rest: Any, env: Any = None, **options: Any) -> Any:
        if self._context.in_script:  # this tool runs the compiler's programs in forks of the script
            args = args if isinstance(args, (str, bytes, os.PathLike)) else list(args)
            self._announce(args)
            env = {os.fsdecode(name): os.fsdecode(text) for name, text in (os.environ if env is None else env).items()}
            env |= {**_variables(self._context, self._round, env), hook.SITE: os.environ[hook.SITE]}
        return start(popen, args, *rest, env=env, **options)

    def _announce(self, command: Any) -> None:
        site = self._context.sites.here()
        os.environ.update({**_variables(self._context, self._round, os.environ), hook.SITE: site})
        look_at_command(self._context, self._round, _words(command), site)


def _variables(context: Context, round_: Round, given: Mapping[str, str]) -> dict[str, str]:
    variables = {hook.ROUND: str(round_.folder), **hook.variables(given)}
    if context.task.host != context.device:
        variables["PATH"] = hook.first_on(given.get("PATH", os.defpath), str(gpu_tools.folder_in(round_.folder)))
    return variables


def _words(command: Any) -> list[str]:
    words = list(map(os.fsdecode, [command] if isinstance(command, (str, bytes, os.PathLike)) else command))
    with contextlib.suppress(ValueError):
        return [piece for word in words for piece in shlex.split(word)]
    return words
