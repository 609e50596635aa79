"""Sets up the virtual GPU or a real one in a process of the program, and starts the program there.

The supervisor calls a `run_` function in a round's first process. The start-up hook calls `attach` in each new Python
below that, once it has imported torch.
"""

import functools
import json
import os
from pathlib import Path

from shmemdoctor._version import __version__
from shmemdoctor.examination.context import Context
from shmemdoctor.languages import load_all
from shmemdoctor.model.codec import decode
from shmemdoctor.probe.real_gpu import Card, Executor, select_card, verify_case
from shmemdoctor.probe.suite_reads import SuiteReads
from shmemdoctor.program import children
from shmemdoctor.program.recorder import Recorder
from shmemdoctor.program.rounds import Firsts, Repeat, Round, SuiteRound
from shmemdoctor.program.script import Deaths, Trace, run_program
from shmemdoctor.protocol import Allowances, Channel, Plan
from shmemdoctor.running.edits import apply_edits
from shmemdoctor.sandbox.policy import switches_for
from shmemdoctor.source.sites import Sites
from shmemdoctor.store.fixes import read_fixes
from shmemdoctor.system import overlay
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.system.starting import become
from shmemdoctor.system.startup.sitecustomize import OVERLAY
from shmemdoctor.virtual_gpu import VirtualGpu, distributed
from shmemdoctor.virtual_gpu.reads import Reads

# Never closed: the process ends with the script, and threads that it leaves running still need the patches.
_patches = Monkeypatches()


def run_command(context: Context, round_: Round) -> None:
    """The command takes over this process."""
    words = [context.task.program.target, *context.task.program.arguments]
    round_.take_turn()
    _prepare(context, round_)
    children.look_at_command(context, round_, words[:1], None)
    try:
        become(words)
    except OSError as error:
        round_.note_death()
        context.gap("script-died", f"{words[0]} cannot be started: {error.strerror}")


def run_script(context: Context, round_: Round) -> None:
    pid, deaths = _prepare(context, round_), Deaths(context, round_)
    if context.task.host is None:
        _on_virtual_gpu(context, round_, deaths, Reads(context, round_))
        run_program(context, round_, deaths)
    elif executor := _on_real_gpu(context, round_):
        verify = functools.partial(verify_case, context, executor) if context.task.program.kind == "case" else None
        run_program(context, round_, deaths, verify)
    if os.getpid() == pid:
        round_.mark_ended()
    else:
        os._exit(0)  # a fork that has run to the end of the script


def run_suite(context: Context, round_: SuiteRound, worker: int, repeat: Repeat | None) -> None:
    from shmemdoctor.probe.suite import Observer, Session  # pytest is there only where a suite is

    pid, reads = _prepare(context, round_), SuiteReads(context, round_)
    gpu, recorder = _on_virtual_gpu(context, round_, Deaths(context, round_), reads)
    Session(context, round_, worker, repeat).run(Observer(context, round_, reads, gpu, recorder))
    if os.getpid() == pid:
        round_.mark_ended()


def _prepare(context: Context, round_: Round) -> int:
    """Makes this process the first of the program, and returns its id."""
    context.scope.pid = pid = os.getpid()
    context.scope.is_muted = round_.is_stopping
    round_.note_first()
    Trace(round_.folder, context.sites, pid).arm()
    if context.task.host:
        select_card(context)
    if context.task.rerun.overlay:
        (round_.folder / OVERLAY).symlink_to(context.task.rerun.overlay)
        overlay.install(context.task.rerun.overlay)
    children.invite(context, round_)
    return pid


def _on_virtual_gpu(context: Context, round_: Round, deaths: Deaths, reads: Reads) -> tuple[VirtualGpu, Recorder]:
    gpu = VirtualGpu(context, round_, reads)
    recorder, deaths.doubt = Recorder(context, round_, gpu), reads.doubt
    for part in (gpu, recorder, reads):
        part.install(_patches)
    _follow(context, round_)
    return gpu, recorder


def _on_real_gpu(context: Context, round_: Round) -> Executor | None:
    card = Card(context, round_.folder)
    try:
        card.install(_patches)
    except Exception as error:  # torch's and Triton's reasons are many: an old driver, no C compiler, no free memory
        message = f"the GPU cannot be used: {' '.join(str(error).split())[:300]}"
        context.gap("cannot-execute", message, advice="leave out --execute, or pass --no-execute")
        return None
    executor = Executor(context, round_, card)
    Recorder(context, round_, executor, examines_alone=True).install(_patches)
    _follow(context, round_)
    return executor


def _follow(context: Context, round_: Round) -> None:
    os.environ.update(switches_for(Allowances.of(context.options)))  # again, since the command may have set its own
    children.Children(context, round_).install(_patches)
    distributed.take_turns_at_ports(_patches, round_)
    if context.options.fixes:
        edits = read_fixes(context.options.fixes).edits
        apply_edits(edits, on_stale=lambda text: context.warn("stale-fix", text))


def attach(folder: str) -> None:
    written = json.loads(Path(folder, "ticket").read_text())
    if written["version"] != __version__:
        raise RuntimeError(f"it has version {__version__}, and the check runs with {written['version']}")
    ticket = decode(children.Ticket, written)
    os.environ.update(ticket.debug_variables)
    plan = Plan.read(ticket.probe)
    task, firsts, languages = plan.tasks[ticket.task], Firsts(Path(ticket.firsts)), load_all()
    for language in languages.values():
        language.prepare(plan.folder)
    context = Context(plan, task, Channel(plan.folder, ticket.task), Sites(ticket.root), languages)
    if task.program.kind == "suite":
        round_: Round = SuiteRound(plan.folder, firsts, folder)
    else:
        round_ = Round(plan.folder, ticket.wanted, is_last=ticket.is_last, firsts=firsts, folder=folder)
    context.scope.test, context.scope.is_muted = round_.running, round_.is_stopping
    children.join(context, round_).record_status_at_exit()
    deaths = Deaths(context, round_)
    if task.host is None:
        reads = SuiteReads if task.program.kind == "suite" else Reads
        _on_virtual_gpu(context, round_, deaths, reads(context, round_))
    else:
        _on_real_gpu(context, round_)
    deaths.watch_child(_patches)
