"""Makes SIGTERM and a closed terminal end a check as Ctrl-C does."""

import contextlib
import signal

from shmemdoctor.cli.exits import Exit


class Interrupts(contextlib.ExitStack):
    """This context manager remembers which signal came, for the exit code."""

    code: int = Exit.INTERRUPTED

    def __enter__(self) -> "Interrupts":
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):  # Windows has no SIGHUP
            if signal.getsignal(number) == signal.SIG_DFL:  # under nohup it is ignored
                self.callback(signal.signal, number, signal.signal(number, self._interrupt))
        return self

    def _interrupt(self, number: int, _: object) -> None:
        self.code = 128 + number
        raise KeyboardInterrupt
