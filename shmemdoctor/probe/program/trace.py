"""Works out where a script was when it crashed, left by `os._exit`, or ran out of time."""

import contextlib
import faulthandler
import os
import re
import signal
import time
from pathlib import Path
from typing import NoReturn

from shmemdoctor.source.sites import Sites, is_machinery

_ASK = signal.SIGRTMAX - 1


class Trace:
    def __init__(self, folder: Path, sites: Sites) -> None:
        self._path, self._sites = folder / "trace", sites

    def arm(self) -> None:
        """Sets up the trace. This is called in the script's process."""
        descriptor, pid, leave = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), os.getpid(), os._exit
        faulthandler.enable(descriptor, all_threads=False)
        faulthandler.register(_ASK, descriptor, all_threads=False)
        os.register_at_fork(after_in_child=faulthandler.disable)

        def trace_and_leave(status: int) -> NoReturn:
            if os.getpid() == pid:
                with contextlib.suppress(OSError):
                    faulthandler.dump_traceback(descriptor, all_threads=False)
            leave(status)

        os._exit = trace_and_leave

    def interrupt(self, pid: int) -> str | None:
        os.kill(pid, _ASK)
        time.sleep(0.1)
        return self.site()

    def site(self) -> str | None:
        text = self._path.read_text(errors="replace") if self._path.exists() else ""
        frames = re.findall(r'^  File "(.*)", line (\d+) in ', text, re.MULTILINE)
        return next((self._sites.show(path, int(line)) for path, line in frames if not is_machinery(path)), None)
