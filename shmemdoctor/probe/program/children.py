"""Watches the processes that a script starts. Their GPU work is out of sight, so any that may do some is a gap.

A forked child stays on the virtual GPU, and reports a launch itself. A new Python loads the witness.
"""

import contextlib
import multiprocessing.process
import os
import re
import shlex
import shutil
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

import psutil
import torch.utils.data

from shmemdoctor.examination.context import Context
from shmemdoctor.hooks import monkeypatches
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.probe.program import gpu_tools
from shmemdoctor.probe.program.native_code import holds_kernels
from shmemdoctor.probe.program.rounds import Round
from shmemdoctor.source import sites

_RECORD = "SHMEMDOCTOR_WITNESS"
_WITNESS = str(Path(monkeypatches.__file__).with_name("witness"))
_PYTHON = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|pytest")
_BETWEEN = (f"{os.sep}subprocess.py", __file__, monkeypatches.__file__)


class Children:
    def __init__(self, context: Context, round_: Round) -> None:
        self._context, self._round = context, round_
        self._sites: dict[str, Path] = {}
        self._tools = ""

    def install(self, patches: Monkeypatches) -> None:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_WITNESS, os.environ.get("PYTHONPATH")]))
        os.environ[_RECORD] = str(self._record("an unknown line"))
        if self._context.task.host is None:
            self._tools = gpu_tools.install(self._round.folder, self._context.device)
            os.environ["PATH"] = os.pathsep.join([self._tools, os.environ.get("PATH", os.defpath)])
            # A forked worker stays on the virtual GPU, where a spawned one would find no GPU and take another path.
            forking = property(lambda _: multiprocessing.get_context("fork"), lambda *_: None)
            patches.set(torch.utils.data.DataLoader, "multiprocessing_context", forking)
        patches.wrap(subprocess.Popen, "__init__", self._popen)
        patches.wrap(multiprocessing.process.BaseProcess, "start", self._start)
        patches.wrap(os, "system", lambda system, command: self._run(command, None, lambda _: system(command)))

    def report(self) -> None:
        """Reports what the children have done since the last call."""
        reported = []
        for site, record in self._sites.items():
            if record.exists():
                if (name := record.read_text().split()[0]) in gpu_tools.NAMES:
                    self._context.unanswered(name, site)
                else:
                    self._gap(f"a child process imports {name}", site)
                reported.append(record)
        examiners = self._round.spared()
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if any(parent.pid in examiners for parent in child.parents()):
                    continue  # the compiler's own tools
                record = Path(child.environ().get(_RECORD, ""))
                site = next((site for site, known in self._sites.items() if known == record), "")
                command = " ".join(child.cmdline())
                if site and not record.exists() and _PYTHON.search(command) and "multiprocessing" not in command:
                    self._gap("a child process is still starting when the script ends", site)
        for record in reported:
            record.unlink(missing_ok=True)

    def _gap(self, what: str, site: str) -> None:
        advice = "check the child's work as a script of its own"
        self._context.gap("child-process", f"{what}, and its GPU work cannot be seen", site, advice)

    def _record(self, site: str) -> Path:
        return self._sites.setdefault(site, self._round.folder / f"child-{len(self._sites)}")

    def _start(self, start: Any, process: Any) -> Any:
        os.environ[_RECORD] = str(self._record(self._context.sites.here()))
        return start(process)

    def _popen(self, start: Any, popen: Any, args: Any, *rest: Any, env: Any = None, **options: Any) -> Any:
        return self._run(args, env, lambda env: start(popen, args, *rest, env=env, **options))

    def _run(self, command: Any, env: Any, start: Any) -> Any:
        # This tool's own frames count here: it runs cuobjdump in forks of the script.
        paths = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(path for path in paths if not path.endswith(_BETWEEN))
        if sites.is_machinery(caller) and "torch/distributed" not in caller:
            return start(env)
        site, words = self._context.sites.here(), _words(command)
        record = os.environ[_RECORD] = str(self._record(site))
        names = [os.path.basename(word) for word in words]
        if any(map(_PYTHON.fullmatch, names)) and any(
            re.fullmatch(r"-[a-zA-Z]*[IES][a-zA-Z]*|PYTHONPATH=.*", w) for w in words
        ):
            self._gap("a child Python runs in isolation", site)
        elif any(holds_kernels(path) for word in words[:8] if (path := shutil.which(word))):
            self._gap("a child process is a CUDA program", site)
        elif tool := next((word for word, name in zip(words, names, strict=True) if name in gpu_tools.NAMES), None):
            self._note_tool(tool, site)
        if env is not None:
            path = os.pathsep.join(filter(None, [_WITNESS, env.get("PYTHONPATH")]))
            env = {**env, _RECORD: record, "PYTHONPATH": path}
            if self._tools:
                env.update(CUDA_VISIBLE_DEVICES="-1", PATH=os.pathsep.join([self._tools, env.get("PATH", os.defpath)]))
        return start(env)

    def _note_tool(self, command: str, site: str) -> None:
        name = os.path.basename(command)
        if not (self._tools and os.path.exists(os.path.join(self._tools, name))):
            self._context.warn("real-gpu-query", f"{name} answers for this machine, not for the chosen GPU", site)
        elif os.path.dirname(command) not in ("", self._tools):
            self._context.unanswered(command, site)


def _words(command: Any) -> list[str]:
    parts = [command] if isinstance(command, (str, bytes, os.PathLike)) else list(command)
    words = [os.fsdecode(part) for part in parts]
    with contextlib.suppress(ValueError):
        return [piece for word in words for piece in shlex.split(word)]
    return words
