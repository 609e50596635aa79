"""Delivers what a command makes: its report, never over a file that the command uses, and its exit code."""

import contextlib
import enum
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from shmemdoctor.errors import UsageError, suggestion
from shmemdoctor.model import Report, Run
from shmemdoctor.project.settings import Settings
from shmemdoctor.report import View, render, words
from shmemdoctor.store.files import require_writable, write_text

_MIN_WIDTH, _MAX_WIDTH = 40, 120
_SEPARATORS = re.compile(r"""[\s=,:;'"<>|&()@]+""")


class Exit(enum.IntEnum):
    OK = 0
    FAILURE = 1
    USAGE = 2
    INCOMPLETE = 3
    INTERRUPTED = 130


def exit_for(*, failed: bool, complete: bool) -> Exit:
    if failed:
        return Exit.FAILURE
    return Exit.OK if complete else Exit.INCOMPLETE


def exit_of_check(report: Report) -> Exit:
    return exit_for(failed=report.has_failure, complete=report.is_complete)


class Interrupts(contextlib.ExitStack):
    """Makes SIGTERM and a closed terminal end a check as Ctrl-C does, and remembers which came, for the exit code."""

    code: int = Exit.INTERRUPTED

    def __enter__(self) -> "Interrupts":
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):  # Windows has no SIGHUP
            if signal.getsignal(number) == signal.SIG_DFL:  # under nohup it is ignored
                self.callback(signal.signal, number, signal.signal(number, self._interrupt))
        return self

    def _interrupt(self, number: int, _: object) -> None:
        self.code = 128 + number
        raise KeyboardInterrupt


class Destination:
    """The place and format of a report. It is made before the work starts, so that a wrong one costs no time."""

    def __init__(self, format_name: str, path: Path | None, formats: Collection[str], *, verbose: bool = False) -> None:
        if format_name not in formats:
            raise UsageError(
                f"--format must be one of {', '.join(formats)}, not {format_name!r}{suggestion(format_name, formats)}"
            )
        self.format = format_name
        self._path = None if path == Path("-") else path
        if self._path:
            require_writable(self._path)
        self.view = View(verbose=verbose) if self._path else terminal_view(verbose)

    def spare(self, *paths: str | Path | None) -> None:
        """Refuses to write over any of these."""
        require_spared("the report", self._path, paths)

    def deliver(
        self,
        work: Callable[..., Report],
        *,
        is_useful_in_part: bool = False,
        is_live: bool = False,
        counts: Callable[[Run], bool] = lambda _: False,
    ) -> Report:
        """A failure that `counts` is told as soon as it is found."""
        from shmemdoctor.checking.session import Interrupted
        from shmemdoctor.cli.progress import terminal_progress

        interrupts = Interrupts()
        try:
            with interrupts, terminal_progress(terminal_view(False) if is_live else None, counts) as progress:
                report = work(progress=progress)
        except KeyboardInterrupt as interrupt:
            if is_useful_in_part and isinstance(interrupt, Interrupted):
                self.write_report(interrupt.report)
            raise SystemExit(interrupts.code) from None
        self.write_report(report)
        return report

    def write_report(self, report: Report) -> None:
        self.write(render(report, self.format, self.view))

    def write_listing(self, as_json: Callable[..., str], as_text: Callable[..., str], *found: object) -> None:
        self.write(as_json(*found) if self.format == "json" else as_text(*found, self.view))

    def write(self, text: str) -> None:
        if self._path is None:
            _print(text)
            return
        try:
            write_text(self._path, text)
        except UsageError:
            _print(text)  # the work is done: do not lose it
            raise


def terminal_view(verbose: bool) -> View:
    wants_color = os.environ.get("FORCE_COLOR") or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")
    return View(
        width=max(_MIN_WIDTH, min(shutil.get_terminal_size().columns, _MAX_WIDTH)),
        color=bool(wants_color) and not os.environ.get("NO_COLOR"),
        unicode=str(sys.stdout.encoding).lower().startswith("utf"),
        verbose=verbose,
    )


def _print(text: str) -> None:
    try:
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        if not isinstance(error, BrokenPipeError):
            raise UsageError(f"cannot write the report: {error.strerror}") from None


def files_named(words: Iterable[str], folder: Path | None = None) -> Iterator[Path]:
    """Yields whatever a word may name: itself, a part as in `--config=a.yaml` or a shell's line, or a module.

    A name that leads nowhere stays relative, since the command may change its folder or its `PYTHONPATH`.
    """
    for word in words:
        for part in filter(None, dict.fromkeys([word, word.partition("=")[2], *_SEPARATORS.split(word)])):
            module = part.replace(".", os.sep)
            for name in (os.path.expanduser(part), f"{module}.py", f"{module}/__main__.py"):
                path = Path(folder or "", name)
                if os.path.isfile(path):
                    yield path
                elif not os.path.isabs(name) and not os.path.exists(path):
                    yield Path(name)


def files_of_scripts(settings: Settings) -> Iterator[Path]:
    for script in settings.scripts:
        for _, arguments in script.variants():
            yield from files_named((script.target, *arguments), script.folder)


def files_read_by(settings: Settings) -> list[Path | None]:
    return [settings.file, settings.baseline, settings.fixes, *files_of_scripts(settings)]


def require_spared(what: str, output: Path | None, used: Iterable[str | Path | None]) -> None:
    if output and any(path and _may_mean(path, output) for path in used):
        raise UsageError(f"{what} would overwrite {output}, which this command uses: write it elsewhere")


def _may_mean(path: str | Path, output: Path) -> bool:
    if os.path.isfile(output) and not os.path.exists(path):
        return os.path.abspath(output).endswith(f"{os.sep}{os.path.normpath(path)}")
    return os.path.realpath(path) == os.path.realpath(output)


def require_sound_outputs(settings: Settings, named: Sequence[Path | None]) -> None:
    """`named` are the files of the program itself."""
    baseline, fixes, patch = settings.write_baseline, settings.write_fixes, settings.write_patch
    require_spared("--write-baseline", baseline, named)
    require_spared("--write-fixes", fixes, [*named, baseline])
    if fixes and settings.quick:
        raise UsageError("--write-fixes needs the search, which --quick leaves out")
    if fixes:
        require_writable(fixes)
    if patch:
        used = [path.resolve() for path in (*files_read_by(settings), *named, baseline, fixes) if path]
        if patch.suffix == ".py" or patch.resolve() in used:
            raise UsageError(f"--write-patch would overwrite {patch}: name a file for the diff, such as fixes.patch")
    if settings.retile and not (fixes or settings.execute):
        raise UsageError("--retile chooses what --write-fixes writes and --execute runs: add one of them")


def saved_fixes(report: Report, path: Path, *, retile: bool, prefix: str = "--") -> str:
    """Writes the fixes file, and returns what to tell the user. The flags of the command start with `prefix`."""
    from shmemdoctor.store.fixes import entry_for, write_fixes

    written = write_fixes(report, path, retile=retile)
    left = [one for one, runs in words.findings(report.runs) if not entry_for(runs[0], one, retile=retile)]
    text = f"wrote {words.count(written, 'fix')} to {path}"
    if left:
        text += f"; there is none to apply for {words.listed(launch.kernel for launch in left)}"
    if any(launch.fix and launch.fix.recipe for launch in left):
        text += f", unless you ask for the edit with {prefix}retile"
    lines = [text]
    if written:
        file, command = shlex.quote(str(path)), words.command_text(report.runs[0])
        flag = f"--fixes {file}" if prefix == "--" else f"{prefix}fixes={file}"
        lines += [
            f"to confirm it, check again with {flag}. To use it:",
            f"  shmemdoctor run --fixes {file} -- {command}",
        ]
    return words.printable("\n".join(lines))
