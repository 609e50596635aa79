"""Keeps what the DSL's pipeline of passes makes of a module in the footprint cache, since that is the slow part."""

import base64
import io
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from shmemdoctor.languages.cute.compilation import digest
from shmemdoctor.languages.interface import Compilation, Goal, LaunchSink
from shmemdoctor.model import Footprint, Problem

_NO_PASSES = "builtin.module()"
# No key covers a file that the passes read, and the script expects the files and the remarks that they write.
_NAMES_FILE = re.compile(r"/|link-libraries|-path\b")


@dataclass
class _Passes(Compilation):
    """Its footprint's `code` is the lowered module."""

    key: str
    compiler: Any
    module: Any
    run: Callable[[], object]
    only_goal: ClassVar[Goal] = "code"
    slowness: ClassVar[int] = 5

    def measure(self, goal: Goal, scratch: str) -> Footprint:
        self.compiler._post_compile_hook = None  # it depends on the call's arguments, so the script's process runs it
        try:
            self.run()
        except Exception as error:
            return Footprint(problem=Problem("error", type(error).__name__))
        self.module.operation.write_bytecode(written := io.BytesIO())
        return Footprint(code=base64.b64encode(zlib.compress(written.getvalue(), 1)).decode())


def run_passes(sink: LaunchSink, dsl: Any, original: Any, module: Any, pipeline: str, *rest: Any, **given: Any) -> Any:
    """Stands in for `Compiler.compile`, which lowers `module` in place."""

    def run(passes: str = pipeline) -> Any:
        return original(module, passes, *rest, **given)

    if _NAMES_FILE.search(pipeline) or given.get("remark_output") or given.get("collect_compiler_diagnostics"):
        return run()
    with sink.blame():
        # The DSL's hash covers the module, its own files, its variables and the options. The pipeline has the target.
        key = digest(dsl.get_module_hash(module, ""), pipeline, rest, given)
        if code := sink.footprint(_Passes(key, dsl.compiler_provider, module, run), "allocation").code:
            _replace(module, type(module).parse(zlib.decompress(base64.b64decode(code)), module.context))
    return run(_NO_PASSES) if code else run()  # the script needs the error itself


def _replace(module: Any, lowered: Any) -> None:
    for operation in list(module.body.operations):
        operation.erase()
    for operation in list(lowered.body.operations):
        module.body.append(operation)
    old, new = module.operation.attributes, lowered.operation.attributes
    for name in [old[index].name for index in range(len(old))]:
        del old[name]
    for index in range(len(new)):
        old[new[index].name] = new[index].attr
