"""Starts a program in a sandbox of its own, with a tracer beside it."""

import functools
import os
import platform
import resource
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

from shmemdoctor.protocol import Contained, Unusable
from shmemdoctor.sandbox import linux
from shmemdoctor.sandbox.file_calls import FileCalls
from shmemdoctor.sandbox.gateway import Certificates, Gateway
from shmemdoctor.sandbox.layer import Downloads, Layer
from shmemdoctor.sandbox.linux import MACHINES, system_call
from shmemdoctor.sandbox.policy import SandboxPolicy, Witness
from shmemdoctor.sandbox.process_calls import ProcessCalls
from shmemdoctor.sandbox.scratch import SHARED_MEMORY, folder_in_memory, remove_tree
from shmemdoctor.sandbox.socket_calls import SocketCalls
from shmemdoctor.sandbox.tracer import CallTracer
from shmemdoctor.system import processes, shortcut

_PR_SET_PTRACER = 0x59616D61
_LONGEST_MESSAGE = 1 << 14


def start(program: Callable[[], object], policy: SandboxPolicy, folder: Path, witness: Witness) -> tuple[int, set[int]]:
    """Forks the program, and returns its id and the sandbox's own. `folder` belongs to this start alone.

    The tracer discards the layer and ends once the program's last process has. Both end with this process.
    """

    def run() -> None:
        processes.end_with_parent()
        program()

    if policy.allowances.has_sandbox:
        return _Enclosure(policy, folder, witness).start(run)
    witness.channel.send(Contained("off"))
    return processes.fork(run), set()


class _Enclosure:
    def __init__(self, policy: SandboxPolicy, folder: Path, witness: Witness) -> None:
        self._policy, self._folder, self._witness = policy, str(folder), witness
        self._downloads = Downloads(os.environ, policy.command)
        self._on_disk = tempfile.mkdtemp(dir=folder)
        self._in_memory = folder_in_memory(policy.scratch) or self._on_disk
        self._program_end, self._tracer_end = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def start(self, program: Callable[[], object]) -> tuple[int, set[int]]:
        with self._program_end, self._tracer_end:
            return processes.fork(functools.partial(self._enter, program)), {processes.fork(self._serve)}

    def _enter(self, program: Callable[[], object]) -> None:
        self._tracer_end.close()
        try:
            self._confine(self._meet_tracer())
        except OSError as error:
            reason = (
                f"the sandbox needs ptrace and seccomp, and cannot start here ({error.strerror or error}), so nothing "
                "was run. With --no-sandbox the program runs all the same, and really writes its made-up values"
            )
            self._witness.channel.send(Unusable(reason))
            return
        shortcut.install(self._folder)
        program()

    def _meet_tracer(self) -> list[str]:
        """Returns the system calls that the tracer handles."""
        if platform.machine() not in MACHINES:
            raise OSError(f"it does not know the system calls of {platform.machine()}")
        if os.path.exists("/proc/sys/kernel/yama"):  # which lets only an ancestor trace, unless it is told otherwise
            system_call("prctl", _PR_SET_PTRACER, os.getppid(), 0, 0, 0)
        with self._program_end as tracer:
            tracer.send(b"%d" % os.getpid())
            word, _, rest = tracer.recv(_LONGEST_MESSAGE).decode().partition(" ")
        if word != "traced":
            raise OSError(rest or "the tracer has ended")
        return rest.split()

    def _confine(self, traced: list[str]) -> None:
        policy = self._policy
        linux.forbid_new_privileges()
        if linux.version():
            own = (policy.scratch, self._in_memory, *policy.caches)
            linux.build_wall([*own, *policy.allowances.paths, *self._downloads.folders])
        linux.install_filter(traced)
        socket.socket(socket.AF_UNIX).close()  # the first call, which fails unless the tracer gets it

    def _serve(self) -> None:
        self._program_end.close()
        processes.end_with_parent()
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each process and download takes some
        try:
            self._trace()
        finally:
            remove_tree(self._on_disk)
            remove_tree(self._in_memory)

    def _trace(self) -> None:
        def note_change() -> None:
            witness.note_change()
            if not layer.unchanged_libraries:
                shortcut.close(self._folder)

        policy, witness = self._policy, self._witness
        shortcut.offer(self._folder, (*policy.libraries, self._folder))
        tops = {SHARED_MEMORY: f"{self._in_memory}/layer"} if self._in_memory != self._on_disk else {}
        layer = Layer({**tops, "/": f"{self._on_disk}/layer"}, policy, self._downloads, note_change)
        certificates = Certificates(self._on_disk)
        gateway = None if policy.allowances.network else Gateway(certificates, witness)
        table = {
            **FileCalls(layer, certificates if gateway else None, witness).handlers(),
            **ProcessCalls(layer.view, witness, allows_network=policy.allowances.network).handlers(),
            **SocketCalls(layer, gateway, self._in_memory, witness).handlers(),
        }
        handlers = {name: handler for names, handler in table.items() for name in names.split()}
        tracer = CallTracer(handlers, witness)
        with self._tracer_end as program:
            try:
                tracer.attach(int(program.recv(_LONGEST_MESSAGE)))
            except OSError as error:
                program.send(f"failed ptrace: {error.strerror}".encode())
                return
            program.send(" ".join(["traced", *handlers]).encode())
        tracer.run()
        if gateway:
            gateway.finish()
        discarded = tuple(layer.discarded())
        witness.channel.send(Contained("full" if linux.version() else "no_wall", discarded))
