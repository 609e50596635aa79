"""Knows what a function does with a value that it is given. It goes by the function itself, never by its name alone.

Finds out whether the program keeps the text that it prints or logs, and so could read a made-up value back.
"""

import ast
import collections
import csv
import functools
import gc
import inspect
import io
import logging
import numbers
import pathlib
import re
import sys
from types import CodeType
from typing import Any, Literal

import numpy as np
import torch

from shmemdoctor.source import sites
from shmemdoctor.source.syntax import UNRESOLVED, attribute_of, code_of, definition_at, parse_file
from shmemdoctor.source.variables import CSV_WRITER, Objects, variables_in

Effect = Literal["rearranges", "converts", "computes", "files", "collects", "exports", "unknown"]
"""A function that rearranges, converts or computes affects only its result, or a log. One that converts asks a number
for its value, where one that computes or exports takes it unasked."""

LOGGERS = re.compile(
    r"(_?warnings|logging|tqdm|rich|loguru|structlog|absl\.logging|click|typer|traceback|_pytest|IPython|wandb|mlflow"
    r"|trackio|comet_ml|neptune|swanlab|clearml|tensorboardX?|torch\.utils\.tensorboard)(\.|$)"
)
# These modules and functions turn a value into nothing but a learning rate, a metric or the choice of a checkpoint.
BOOKKEEPERS = re.compile(
    r"torch\.optim\.lr_scheduler\b|transformers\.trainer evaluate$|(lightning\.pytorch|pytorch_lightning)\."
    r"(loggers|callbacks\.(progress|model_checkpoint)|trainer\.connectors\.logger_connector)"
)
# These write weights or figures out, and launch nothing. Each is a module, and a qualified name in it.
_RECORDERS = re.compile(
    r"(transformers|diffusers|peft|sentence_transformers|huggingface_hub)\.\S+ \w+\.save_pretrained"
    r"|transformers\.trainer\w* (Trainer\.)?(save_model|save_state|save_metrics|log_metrics)"
    r"|transformers\.(trainer_callback|integrations\.integration_utils|utils\.notebook) \w+\.on_log"
    r"|accelerate\.\S+ (\w+\.)?(print|log|save(_state|_model)?|(get_)?state_dict|zero_grad)"
    r"|accelerate\.\S+ (\w+\.)?(wait_for_everyone|unwrap_model)"
    r"|(pytorch_)?lightning(_fabric)?\.\S+ \w+\.(log(_dict|_metrics)?|print|save(_checkpoint)?|zero_grad)"
    r"|deepspeed\.runtime\.\S+ \w+\.(save_checkpoint|zero_grad)"
    r"|safetensors\.\w+ save(_file|_model)?|PIL\.Image Image\.save|torchvision\.utils save_image"
)
_RUNS_THE_PROGRAM = re.compile(r"\b(invoke|forward|main|run_\w+|evaluate|predict|agent|getfixturevalue|__call__)$")
_LOGS = re.compile(r"log|debug|info|warn|error|exception|critical|success|print|s?echo|write|add_|set_(postfix|desc)")
_REARRANGES = (list, tuple, dict, enumerate, zip, reversed)
_CONVERTS = (print, float, int, bool, str, repr, format, round, abs, min, max, sum, sorted, len, any, all, divmod, set)
_NUMPY = """array asarray mean average median std var sum prod min max amin amax argmin argmax round around clip unique
    percentile quantile nanmean concatenate stack cumsum diff sort norm count_nonzero bincount histogram array2string
    all any allclose isclose array_equal"""
_PURE = {"math": "", "statistics": "", "pprint": "pprint pp pformat", "json": "dumps", "textwrap": ""}
_COLLECTS = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault"}
_FILES = (io.TextIOWrapper, io.BufferedWriter, io.FileIO)
_VALUE_METHODS = {name for kind in (str, bytes, list, dict, float, int, np.ndarray) for name in dir(kind)}


def identity_of(callee: Any) -> tuple[str, str]:
    """Returns its module and its qualified name. A wrapper that has copied another's module is known by its own."""
    code = code_of(callee)
    if code and (wrapped := _name_of_wrapped(code)) in code.co_freevars:
        return identity_of(callee.__closure__[code.co_freevars.index(wrapped)].cell_contents)
    module = attribute_of(callee, "__module__")
    if code and not sites.is_machinery(code.co_filename) and "/lightning_utilities/" not in code.co_filename:
        module = callee.__globals__.get("__name__")
    name = attribute_of(callee, "__name__" if isinstance(callee, np.ufunc) else "__qualname__")
    return module if isinstance(module, str) else type(callee).__module__, name if isinstance(name, str) else ""


def _name_of_wrapped(code: CodeType) -> str:
    """This tool's patches, and Accelerate's `on_main_process`, only stand for a function in their closure."""
    if code.co_name == "_inner" and code.co_filename.endswith("/accelerate/accelerator.py"):
        return "function"
    return "original" if sites.is_own(code.co_filename) else ""


def keeps_records(callee: Any) -> bool:
    """An object of a logger's class may be anything when it is called, such as one of click's commands."""
    module, name = identity_of(callee)
    is_logger = LOGGERS.match(module) and (inspect.isroutine(callee) or isinstance(callee, type))
    return bool((is_logger and not _RUNS_THE_PROGRAM.search(name)) or _RECORDERS.fullmatch(f"{module} {name}"))


def effect_of(call: ast.Call, objects: Objects) -> Effect:
    callee, named = objects.of(call.func), {one.arg: one.value for one in call.keywords}
    owner = objects.of(call.func.value) if isinstance(call.func, ast.Attribute) else UNRESOLVED
    module, qualified_name = identity_of(callee)
    name = qualified_name.rpartition(".")[2]
    if (
        isinstance(call.func, ast.Attribute)
        and isinstance(call.func.value, ast.Subscript)
        and call.func.attr in _COLLECTS
    ):
        return "collects"  # which is harmless only in a container of the function's own
    blocks = list(objects.variables.around(call))
    if any("redirect_std" in ast.unparse(item) for block in blocks for item in getattr(block, "items", ())):
        return "exports"
    is_fatal = isinstance(blocks[0], ast.Raise) and not any(isinstance(block, ast.Try) for block in blocks)
    if is_fatal and not code_of(callee):
        return "converts"
    if name.startswith("write") and _is_one_of(owner, (CSV_WRITER, csv.DictWriter)):
        return _writing(_stream_of_csv_writer(getattr(call.func, "value"), objects), "converts")  # noqa: B009
    if callee is UNRESOLVED or named.keys() & {"out", "key"}:
        return "exports" if "out" in named else "unknown"
    if callee is print:
        return _writing(objects.of(named["file"]) if "file" in named else sys.stdout, "converts")
    if callee is map and call.args:
        return "converts" if any(objects.of(call.args[0]) is one for one in _CONVERTS) else "unknown"
    if any(callee is one for one in (*_REARRANGES, *_CONVERTS)):
        return "rearranges" if callee in _REARRANGES else "converts"
    if (
        (isinstance(owner, str) and not code_of(callee))
        or (LOGGERS.match(module) and _LOGS.match(name))
        or (BOOKKEEPERS.match(module) and name == "step")
    ):
        return "converts"
    if name in ("write", "writelines") and (effect := _writing(owner, "converts")) != "unknown":
        return effect
    if name in _COLLECTS and _is_one_of(owner, (list, dict, set, collections.deque)) and inspect.isroutine(callee):
        return "unknown" if code_of(callee) else "collects"
    if name == "dump" and module in ("json", "_pickle", "yaml") and len(call.args) > 1:
        return "files" if _writing(objects.of(call.args[1]), "computes") != "unknown" else "exports"
    if callee is torch.save and call.args[1:]:
        return "exports" if _is_one_of(objects.of(call.args[1]), (io.BytesIO,)) else "files"
    if name.startswith("write") and _is_one_of(owner, (pathlib.Path,)):
        return "files"
    if module.partition(".")[0] == "numpy":
        return _of_numpy(callee, name, call, objects)
    if module in _PURE and name in (_PURE[module].split() or [name]):
        return "computes"
    return (
        "exports" if module in ("_struct", "array", "ctypes", "random", "cmath", "decimal", "fractions") else "unknown"
    )


def is_plain_operand(node: ast.AST, objects: Objects) -> bool:
    """An object of the user's may keep what its operator is given."""
    value = objects.of(node)
    return value is UNRESOLVED or _is_one_of(value, (numbers.Number, str, list, tuple, np.ndarray, torch.Tensor))


def is_pure_method(call: ast.Call, name: str) -> bool:
    """Tells whether this method of a number, a string, a container or an array hands it to nothing but the result."""
    has_target = any(one.arg in ("out", "key") for one in call.keywords) or (name in dir(np.ndarray) and call.args[1:])
    return name in _VALUE_METHODS and name not in ("tofile", "dump") and not has_target


def _of_numpy(callee: Any, name: str, call: ast.Call, objects: Objects) -> Effect:
    if name.startswith("save"):
        return "exports" if call.args and _is_one_of(objects.of(call.args[0]), (io.BytesIO, io.StringIO)) else "files"
    is_known = isinstance(callee, np.ufunc) or name in _NUMPY.split() or _is_one_of(callee, (np.generic,))
    # A later argument may be `out`, as the third of `np.maximum` is.
    return "computes" if is_known and len(call.args) <= getattr(callee, "nin", 2) else "exports"


def _stream_of_csv_writer(node: ast.AST, objects: Objects) -> Any:
    if not isinstance(writer := objects.of(node), type):
        held = gc.get_referents(getattr(writer, "writer", writer))  # it has no attribute for its stream's `write`
        return next((one.__self__ for one in held if inspect.isbuiltin(one)), UNRESOLVED)
    makers = objects.variables.named(node.id, node).values if isinstance(node, ast.Name) else [node]
    streams = [objects.of(one.args[0]) if isinstance(one, ast.Call) and one.args else UNRESOLVED for one in makers]
    return streams[0] if streams and all(one is streams[0] for one in streams) else UNRESOLVED


def _writing(stream: Any, to_terminal: Effect) -> Effect:
    if stream is sys.stdout or stream is sys.stderr:
        return "unknown" if isinstance(stream, io.StringIO) else to_terminal
    return "files" if _is_one_of(stream, _FILES) and "+" not in str(getattr(stream, "mode", "")) else "unknown"


def _is_one_of(value: Any, kinds: tuple[type, ...]) -> bool:
    return issubclass(value if isinstance(value, type) else type(value), kinds)


_OF_A_STREAM = ("__init__", "write", "flush", "close")


def is_output_kept() -> bool:
    buffers = (attribute_of(one, "stream") for one in _handlers() if not type(one).__module__.startswith("_pytest"))
    writes = (attribute_of(type(stream), "write") for stream in (sys.stdout, sys.stderr))
    return any(type(one) is io.StringIO for one in buffers) or any(map(_keeps_text, filter(code_of, writes)))


def is_log(path: str) -> bool:
    return any(attribute_of(handler, "baseFilename") == path for handler in _handlers())


def _handlers() -> list[Any]:
    return [reference() for reference in list(vars(logging)["_handlerList"])]


@functools.cache
def _keeps_text(write: Any) -> bool:
    """Tells whether this `write` adds to an attribute that other code reads. One that only buffers a line does not."""
    path = write.__code__.co_filename
    definition = None if sites.is_machinery(path) else definition_at(path, write.__code__.co_firstlineno)
    if definition is None or keeps_records(write):
        return False
    variables, nodes = variables_in(parse_file(path)), list(ast.walk(definition))
    grown = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    grown += [node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in ("append", "extend")]  # type: ignore[misc]
    loads = (load for node in grown for load in variables.attributes.get(getattr(node, "attr", ""), ()))
    return any(getattr(variables.scope_of(load), "name", "") not in _OF_A_STREAM for load in loads)
