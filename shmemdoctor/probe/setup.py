"""Sets up the virtual GPU or a real one in a script's process, and runs the script or the suite there."""

import functools
import os
from collections.abc import Callable

from shmemdoctor.examination.context import Context
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.probe.program.children import Children
from shmemdoctor.probe.program.recorder import Recorder
from shmemdoctor.probe.program.rounds import Round
from shmemdoctor.probe.program.script import run_program
from shmemdoctor.probe.real_gpu.card import Card
from shmemdoctor.probe.real_gpu.executor import Executor
from shmemdoctor.probe.real_gpu.verification import verify_case
from shmemdoctor.probe.suite.attempts import Attempts
from shmemdoctor.probe.suite.reads import SuiteReads
from shmemdoctor.probe.suite.sharing import Share
from shmemdoctor.probe.virtual_gpu import VirtualGpu
from shmemdoctor.probe.virtual_gpu.reads import Reads
from shmemdoctor.runtime.applying import apply_fixes

# Never closed: the process ends with the script, and threads that it leaves running still need the patches.
_patches = Monkeypatches()


def run_script(context: Context, round_: Round) -> None:
    context.scope.pid = os.getpid()
    if context.task.private_home:
        os.environ["HOME"] = str(round_.folder)
        os.environ.pop("XDG_CACHE_HOME", None)
    finish = (_on_real_gpu if context.task.host else _on_virtual_gpu)(context, round_)
    if context.in_script:
        finish()
        round_.mark_ended()


def run_suite(context: Context, attempts: Attempts, share: Share, worker: int) -> None:
    # pytest is there only where a suite is.
    from shmemdoctor.probe.suite.observer import Observer
    from shmemdoctor.probe.suite.session import Session

    context.scope.pid, reads = os.getpid(), SuiteReads(context, attempts)
    gpu = VirtualGpu(context, attempts, reads)
    recorder = Recorder(context, attempts, gpu, share.index_of)
    for part in (gpu, recorder, reads):
        part.install(_patches)
    _apply_fixes(context)
    Session(context, attempts, share, worker).run(Observer(context, attempts, reads, gpu, recorder))
    if context.in_script:
        gpu.finish()
        attempts.mark_ended()


def _on_virtual_gpu(context: Context, round_: Round) -> Callable[[], None]:
    gpu = VirtualGpu(context, round_, reads := Reads(context, round_))
    gpu.install(_patches)
    Recorder(context, round_, gpu).install(_patches)
    _apply_fixes(context)
    run_program(context, on_zero=reads.doubt_shown)
    return gpu.finish


def _on_real_gpu(context: Context, round_: Round) -> Callable[[], None]:
    card = Card(context, round_.folder)
    try:
        card.install(_patches)
    except Exception as error:  # torch's and Triton's reasons are many: an old driver, no C compiler, no free memory
        reason = " ".join(str(error).split())[:300]
        return lambda: context.gap(
            "cannot-execute", f"the GPU cannot be used: {reason}", advice="leave out --execute, or pass --no-execute"
        )
    executor, children = Executor(context, round_, card), Children(context, round_)
    Recorder(context, round_, executor).install(_patches)
    children.install(_patches)
    _apply_fixes(context)
    is_case = context.task.program.kind == "case"
    if run_program(context, functools.partial(verify_case, context, executor) if is_case else None):
        executor.survived()
    return children.report


def _apply_fixes(context: Context) -> None:
    if context.task.fixes:
        apply_fixes(context.task.fixes, on_stale=lambda text: context.warn("stale-fix", text))
