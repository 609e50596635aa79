"""Looks over a program's processes from outside, and leaves a gap for each that has died or works out of sight."""

import contextlib
import os
import re
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

import psutil

from shmemdoctor.examination.context import Context
from shmemdoctor.program import gpu_tools
from shmemdoctor.program.children import report_elsewhere, report_unwatched
from shmemdoctor.program.rounds import Round
from shmemdoctor.program.script import ADVICE, Trace
from shmemdoctor.sandbox.socket_calls import is_this_machine
from shmemdoctor.store.redaction import hidden
from shmemdoctor.system import processes
from shmemdoctor.system.startup.sitecustomize import SITE

_GPU_LIBRARY = re.compile(rb"/lib(torch_cpu|cublas|cudnn|rocblas)[.-]")
_TORCH_OR_TRITON = re.compile(rb"/lib(torch_python|triton)")
_COMPILERS = re.compile(r"cuobjdump|ptxas|nvdisasm|nvcc|fatbinary|nvlink|cicc")
_STARTS_MORE = re.compile(r"python.*|(ba|da|z|k)?sh")
_GOOD_ENDS = (0, 129, 130, 131, 137, 143)  # a handler of a signal to stop exits with 128 and its number
_IDLE_SECONDS, _IDLE_WORK = 2.0, 0.1
_OWN_WORKERS = {
    "Ray": "call ray.init() with no address, so that it starts workers of its own",
    "Dask": "call Client() with no address, so that it starts workers of its own",
}
_LAUNCHES_KERNELS = re.compile(rb"/lib(cuda|amdhip64|triton)\.so")
# A linker only reads the driver's symbols, and MPI's launchers only map the machine.
_ASKS_NOTHING = re.compile(r"(.*-)?ld(\..*)?|ldconfig.*|mpirun.*|mpiexec.*|orte.*|prte.*|hydra.*")


class Census:
    def __init__(self, context: Context, round_: Round, helpers: set[int]) -> None:
        self._context, self._round, self._helpers = context, round_, helpers
        self._living: list[psutil.Process] = []
        self._doubted: set[int] = set()
        self._busy_at, self._work = 0.0, 0.0

    def living(self) -> list[psutil.Process]:
        """Returns the program's processes, each parent before its children."""
        families = processes.by_child()
        own = self._round.spared() | self._helpers
        living = []
        for pid in (pid for child, family in families.items() if child not in own for pid in family):
            with contextlib.suppress(psutil.Error):
                living.append(psutil.Process(pid))
        return list(filter(is_alive, living))

    def take(self) -> None:
        self._living, work = self.living(), 0.0
        for process in self._living:
            with contextlib.suppress(psutil.Error, OSError):
                work += sum(process.cpu_times()[:2])
                self._look_at(process)
        if abs(work - self._work) > _IDLE_WORK:
            self._busy_at, self._work = self._round.seconds, work

    def note_activity(self) -> None:
        self._busy_at = self._round.seconds

    @property
    def is_idle(self) -> bool:
        """Tells whether what is left of the program has nothing more to do."""
        return not self._living or self._round.seconds - self._busy_at > _IDLE_SECONDS

    def report_leftovers(self) -> None:
        for process in self._living:
            with contextlib.suppress(psutil.Error):
                if _STARTS_MORE.fullmatch(os.path.basename(process.exe())) and not _is_tracker(process):
                    message = f"{_name_of(process)} was still waiting when the program ended, and was stopped"
                    advice = "end it with the program, or use --until-quiet"
                    self._context.gap("child-process", message, process.environ().get(SITE), advice)

    def busiest_site(self) -> str | None:
        """Returns where the program is. The last process to join is the likeliest to be at work."""
        living = {process.pid for process in self._living}
        members = [pid for pid in self._round.members() if pid in living]
        return Trace(self._round.folder, self._context.sites, members[-1]).interrupt() if members else None

    def _look_at(self, process: psutil.Process) -> None:
        name, mapped = process.name(), Path(f"/proc/{process.pid}/maps").read_bytes()
        if os.fsencode(os.path.realpath(self._round.state)) in mapped or _COMPILERS.match(name):
            return
        if mapped != Path(f"/proc/{process.pid}/maps").read_bytes() and process.pid not in self._doubted:
            self._doubted.add(process.pid)  # it may be ending, and then its list is cut short
            return
        site = process.environ().get(SITE)
        report_elsewhere(self._context, name, site)
        if _TORCH_OR_TRITON.search(mapped):
            advice = "install shmemdoctor for that Python, and let it keep its environment variables"
            report_unwatched(self._context, f"{_name_of(process)} did not load the start-up hook", site, advice)
        elif not name.startswith("python") and (_GPU_LIBRARY.search(mapped) or gpu_tools.holds_kernels(process.exe())):
            report_unwatched(self._context, f"{name} is a CUDA program", site)


def report_children(context: Context, round_: Round) -> None:
    """Reports what has become of the program's children since the last call."""

    def is_new(*record: object) -> bool:
        return round_.firsts.offer("reported", repr((round_.folder, record)), "yes")[1]

    for number, (python, problem, site) in enumerate(round_.journal("unwatched").read()):
        if is_new("unwatched", number):
            what = f"{python} cannot load shmemdoctor ({problem[:300]})"
            report_unwatched(context, what, site, "install this version of shmemdoctor in that environment")
    for number, (tool, site) in enumerate(round_.journal("unanswered").read()):
        if is_new("unanswered", number):
            context.unanswered(tool, site or "")
    members = [one for one in round_.journal("members").read() if not is_alive(one[0]) and is_new(one[0])]
    on_purpose, excused = round_.ended_on_purpose(), round_.excused()
    for pid, group, site, test in members:
        trace = Trace(round_.folder, context.sites, pid)
        end = _bad_end(trace, is_intended=bool({pid, group} & on_purpose))
        if end and pid not in excused and test == context.scope.test and (round_.note_death() or test):
            context.gap("script-died", f"a child process {end}", trace.site() or site, ADVICE)


def has_loaded(pid: int, library: re.Pattern[bytes] = _TORCH_OR_TRITON) -> bool:
    try:
        return bool(library.search(Path(f"/proc/{pid}/maps").read_bytes()))
    except OSError:
        return False


def _bad_end(trace: Trace, *, is_intended: bool) -> str | None:
    status, signal = trace.status(), trace.fatal_signal()
    if signal:
        return f"crashed: {signal}"
    if status in _GOOD_ENDS or (status is None and (is_intended or signal == "")):
        return None
    return "was killed" if status is None else f"exited with status {status}"


def is_alive(process: psutil.Process | int) -> bool:
    try:
        return (psutil.Process(process) if isinstance(process, int) else process).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_tracker(process: psutil.Process) -> bool:
    return any("resource_tracker" in word for word in process.cmdline())


def _name_of(process: psutil.Process) -> str:
    first, *rest = process.cmdline() or [process.name()]
    return f"`{' '.join(' '.join([os.path.basename(first), *hidden(rest)]).split())[:80]}`"


def hidden_clusters() -> dict[str, None]:
    """Returns the files through which a bare `ray.init()` would join a cluster that is already running."""
    folder = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    paths = (os.path.abspath(f"{one}/ray/ray_current_cluster") for one in (folder, "/tmp"))
    return dict.fromkeys(filter(os.path.exists, paths))


class Clusters:
    """A cluster is the program's own if one of its processes listens at the address, or if it has ended."""

    def __init__(self, context: Context, round_: Round, living: Callable[[], list[psutil.Process]]) -> None:
        self._context, self._round, self._living = context, round_, living
        self._seen: set[tuple[str, str]] = set()

    def report_new(self) -> bool:
        """Returns whether the program has turned to a cluster of another's since the last call."""
        new = set(map(tuple, self._round.journal("clusters").read())) - self._seen
        self._seen |= new
        places = [(library, urlsplit(f"//{address.rpartition('://')[2]}")) for library, address in sorted(new)]
        foreign = [(library, place) for library, place in places if not self._is_own(place)]
        for library, place in foreign:
            what = f"the {library} cluster at {place.netloc.rpartition('@')[2]} is not the program's own"
            report_unwatched(self._context, what, None, _OWN_WORKERS[library])
        return bool(foreign)

    def _is_own(self, place: SplitResult) -> bool:
        try:
            host = str(socket.getaddrinfo(place.hostname or "localhost", None)[0][4][0])
            listeners = _listeners(place.port)
        except (OSError, ValueError):
            return False
        others = listeners - {process.pid for process in self._living()}
        return is_this_machine(host) and not (others and others & _listeners(place.port))  # one may have just ended


def report_service(context: Context, port: int) -> None:
    """Even a GET can make a model's server launch kernels. Whoever has started the check is no such server."""
    callers = {process.pid for process in psutil.Process().parents()}
    for pid in _listeners(port) - callers:
        if pid and has_loaded(pid, _LAUNCHES_KERNELS):
            what = f"the server at port {port} is not the program's own"
            report_unwatched(context, what, None, "stop it, and start it from the command that you check")


def note_question(context: Context, round_: Round, pid: int, path: str) -> None:
    """Whether the virtual GPU answers is known only later, since the process may be about to join."""
    if context.task.host is not None or not gpu_tools.is_question(path, context.device):
        return
    with contextlib.suppress(psutil.Error):
        name, asked = psutil.Process(pid).name(), os.path.basename(path)
        if asked in gpu_tools.NAMES:
            context.unanswered(path, "")
        elif not (_ASKS_NOTHING.fullmatch(name) or has_loaded(pid)):
            round_.journal("questions").append(pid, name, asked)


def report_questions(context: Context, round_: Round) -> None:
    members = round_.members()
    for pid, name, asked in round_.journal("questions").read():
        if pid not in members:
            context.unanswered(f"{name}, which looks for {asked},", "")


def _listeners(port: int | None) -> set[int | None]:
    """Another user's process has no id here."""
    sockets = psutil.net_connections("tcp")
    return {one.pid for one in sockets if one.status == psutil.CONN_LISTEN and one.laddr and one.laddr.port == port}
