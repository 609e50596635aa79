"""Holds the table of what the functions of known libraries do. Any other function is judged by its source.

A function is known by the module that defines it and by its qualified name, never by the name that calls it. A wrong
row can hide a launch, so list no function that runs the program's code, or mark it with `Does.STEER`.
"""

import enum
import functools
import inspect
import re
import sys
from types import CodeType, FrameType
from typing import Any

import numpy as np

from shmemdoctor.source import sites
from shmemdoctor.source.syntax import attribute_of, code_of, has_source


class Does(enum.Flag):
    NOTHING_KNOWN = 0

    # What a call does, if a branch leads to it.
    NO_HARM = enum.auto()
    """It launches nothing. Where it is Python code of an installed library, its source is read all the same."""
    LEAVE_NO_TRACE = enum.auto()
    """It changes nothing that later code could ask about, such as a file. A test's helper may call only these."""
    RECORD = enum.auto()
    """It logs, or writes weights or figures out, and launches nothing."""
    STEER = enum.auto()
    """It runs code that it is given, or changes what later code does. This overrules the three above."""
    ASSERT = enum.auto()
    FAIL = enum.auto()
    EXIT = enum.auto()
    CALL_LOG_CALLBACKS = enum.auto()
    STAY_ON_HOST = enum.auto()
    """Nothing in its library can launch, unless that is given something that can."""
    HOLD_DATA = enum.auto()
    """The objects of this class hold nothing that can launch."""

    # What it does with a number that it is given.
    CONVERT = enum.auto()
    """It asks the number for its value, which affects only the result or a log."""
    COMPUTE = enum.auto()
    """It takes the value unasked, which affects only the result."""
    DUMP = enum.auto()
    """It writes the value to the stream that is its second argument."""
    EXPORT = enum.auto()
    """It takes the value unasked, to where it cannot be followed."""
    LOAD_WEIGHTS = enum.auto()
    LOAD_CHECKPOINT = enum.auto()
    TIDY_FILES = enum.auto()
    """It only copies, moves or removes the files that the value names."""

    # What it returns.
    GIVE_TENSORS = enum.auto()
    GIVE_MODULES = enum.auto()
    UNWRAP_MODEL = enum.auto()
    FETCH = enum.auto()
    """It returns what a file holds, and does nothing else with that."""

    # What it is about, if it reads a value itself.
    LOG = enum.auto()
    KEEP_BOOKS = enum.auto()
    """It turns the value into nothing but a learning rate, a metric or the choice of a checkpoint."""
    FORWARD = enum.auto()
    """What becomes of the value depends on its caller."""
    SAVE_SETTINGS = enum.auto()
    """It writes a model's settings or figures, and what it reads only goes into those files."""
    SAVE_BY_ADDRESS = enum.auto()
    """It takes the addresses of tensors to find tied weights, and to write them."""


_ALL = ".*"
_PYTHON = "builtins|_?io|os|posix|posixpath|genericpath|shutil|time|pathlib|datetime|copy|json|_?pickle|_?csv|gc|math"
_TORCH = r"(?!.*(triton|flex|_inductor|_dynamo|_native))torch"
_STAND_INS_FOR_TORCH = r"shmemdoctor\.virtual_gpu(?!\.(extensions|torch_compile))"
_ORDINARY = f"{_PYTHON}|numpy|safetensors|{_TORCH}|{_STAND_INS_FOR_TORCH}"
_LOGGERS = (
    r"_?warnings|logging|tqdm|rich|loguru|structlog|absl\.logging|click|typer|traceback|_pytest|IPython|wandb|mlflow"
    r"|trackio|comet_ml|neptune|swanlab|clearml|tensorboardX?|torch\.utils\.tensorboard|matplotlib|seaborn"
)
_FOR_THE_HOST = (
    "builtins|_?io|posixpath|genericpath|shutil|glob|tempfile|time|_?datetime|pathlib|copy|json|_?csv|math|statistics"
    "|_?collections|itertools|_?operator|_?functools|re|string|textwrap|pprint|enum|dataclasses|argparse|types|typing"
    "|abc|_?warnings|logging|tqdm|rich|numpy|scipy|pandas|sklearn|matplotlib|seaborn|PIL|yaml|tabulate"
)
_LIBRARIES_OF_MODELS = "transformers|diffusers|peft|trl|sentence_transformers|huggingface_hub"
_BOOKKEEPERS = (
    r"torch\.optim\.lr_scheduler|(lightning\.pytorch|pytorch_lightning)\."
    r"(loggers|callbacks\.(progress|model_checkpoint)|trainer\.connectors\.logger_connector)"
)
_TOKENIZERS = r"transformers\.(tokenization_\w+|processing_utils)"
_LIGHTNING = "(pytorch_)?lightning(_fabric)?"
_TIDIES = "remove|unlink|rmtree|copy(2|file|tree)?|move|rename|replace|symlink|makedirs"
_COMPUTATIONS_OF_NUMPY = (
    "array|asarray|mean|average|median|std|var|sum|prod|min|max|amin|amax|argmin|argmax|round|around|clip|unique"
    "|percentile|quantile|nanmean|concatenate|stack|cumsum|diff|sort|norm|count_nonzero|bincount|histogram"
    "|array2string|all|any|allclose|isclose|array_equal"
)
# A row holds for these modules with all their submodules, and for the qualified names that end in these.
_TABLE = [
    (Does.NO_HARM, _ORDINARY, _ALL),
    (Does.NO_HARM, "torch", "parameters|state_dict|zero_grad"),
    (Does.LEAVE_NO_TRACE, f"builtins|math|numpy|{_TORCH}|{_STAND_INS_FOR_TORCH}|{_LOGGERS}", _ALL),
    (Does.STEER, "os|posix", r"setdefault|unsetenv|\w*spawn\w*"),
    (Does.STEER, _ORDINARY, r"(set|del)attr|exec\w*|eval|next|map|filter|__\w+|system|popen|fork|chdir|kill|putenv"),
    (Does.STEER, _ORDINARY, r"_?set_\w*|use_\w*|enable_\w*|\w*_|backward|grad|apply|compile|checkpoint|vmap|step"),
    (Does.STEER, _ORDINARY, "forward|train|to|half|float|double|bfloat16|cuda|type"),
    (Does.STEER, r"torch\.nn\.modules", r"cpu|add_module|register_\w+"),
    (Does.STEER, r"torch\.(autograd\.(gradcheck|functional)|_functorch|func|utils\.checkpoint)", _ALL),
    (Does.RECORD | Does.LOG, _LOGGERS, _ALL),
    (Does.CONVERT, _LOGGERS, r"(log|debug|info|warn|error|exception|critical|success|print|s?echo|write)\w*"),
    (Does.CONVERT, _LOGGERS, r"(add_|set_postfix|set_desc)\w*"),
    (Does.CONVERT, "matplotlib|seaborn", r"\w*plot|scatter|barh?|hist|imshow|heatmap|semilogy|\w*title|text|annotate"),
    (Does.STAY_ON_HOST, _FOR_THE_HOST, _ALL),
    (Does.HOLD_DATA, r"_?io|pathlib|numpy|pandas|PIL|logging|matplotlib|tensorboardX", _ALL),
    (Does.HOLD_DATA, r"torch\.(utils\.tensorboard|autograd\.grad_mode|amp\.autocast_mode)", _ALL),
    (Does.STEER, _LOGGERS, r"invoke|forward|main|run_\w+|evaluate|predict|agent|getfixturevalue|__call__"),
    (Does.STEER, r"_pytest\.monkeypatch", _ALL),
    (Does.RECORD, _LIBRARIES_OF_MODELS, r"\w+\.save_pretrained"),
    (Does.SAVE_SETTINGS, _LIBRARIES_OF_MODELS, "save_pretrained|create_model_card|save_metrics"),
    (Does.RECORD, r"transformers\.trainer\w*", "save_model|save_state|save_metrics|log_metrics"),
    (Does.RECORD, r"transformers\.(trainer_callback|integrations\.integration_utils|utils\.notebook)", r"\w+\.on_log"),
    (Does.RECORD, "accelerate", "print|log|save(_state|_model)?|(get_)?state_dict|zero_grad"),
    (Does.RECORD, "accelerate", "wait_for_everyone|unwrap_model"),
    (Does.RECORD, _LIGHTNING, r"\w+\.(log(_dict|_metrics)?|print|save(_checkpoint)?|zero_grad)"),
    (Does.RECORD, r"deepspeed\.runtime", r"\w+\.(save_checkpoint|zero_grad)"),
    (Does.RECORD, "safetensors", "save(_file|_model)?"),
    (Does.RECORD, r"PIL\.Image", r"Image\.save"),
    (Does.RECORD, r"torchvision\.utils", "save_image"),
    (Does.CALL_LOG_CALLBACKS, r"transformers\.trainer", r"Trainer\.log"),
    (Does.ASSERT, r"numpy|unittest|triton\.testing", r"_?assert(?!_?([rR]aises|[wW]arns))\w*"),
    (Does.FAIL, "_pytest|unittest", r"fail|_Fail\.__call__"),
    (Does.EXIT, "sys|posix|argparse|click|_pytest", "_?exit|abort|fail"),
    (Does.EXIT, r"_sitebuiltins|_pytest\.outcomes", _ALL),
    (Does.COMPUTE, r"math|statistics|textwrap|tabulate|sklearn\.metrics|scipy\.(stats|special)", _ALL),
    (Does.COMPUTE, "pandas", "DataFrame|Series|from_(dict|records)|concat|json_normalize"),
    (Does.COMPUTE, _TOKENIZERS, "(batch_)?decode"),
    (Does.COMPUTE, "string", r"Template\.(safe_)?substitute"),
    (Does.COMPUTE, "pprint", "pprint|pp|pformat"),
    (Does.COMPUTE, "json|yaml", "(safe_)?(dump|load)s?"),
    (Does.COMPUTE, "_?csv", "reader|DictReader"),
    (Does.COMPUTE, "numpy", _COMPUTATIONS_OF_NUMPY),
    (Does.DUMP, "json|_pickle|yaml", "(safe_)?dump"),
    (Does.FETCH, "_?io|pathlib|numpy|pandas", "open|read_(text|bytes|csv|json)|load(txt)?"),
    (Does.EXPORT, "_struct|array|ctypes|random|cmath|decimal|fractions|numpy", _ALL),
    (Does.LOAD_WEIGHTS, "torch|accelerate", r"\w+\.load_state_dict"),
    (Does.LOAD_CHECKPOINT, r"torch\.serialization|safetensors", "load(_file)?"),
    (Does.TIDY_FILES, "posix|os|shutil", _TIDIES),
    (Does.COMPUTE, "posixpath|genericpath", "join|basename|dirname|exists|isfile|isdir"),
    (Does.GIVE_TENSORS, "torch", "(named_)?(parameters|buffers)|state_dict"),
    (Does.GIVE_MODULES, "torch", "(named_)?(modules|children)"),
    (Does.UNWRAP_MODEL, "accelerate", "unwrap_model"),
    (Does.KEEP_BOOKS, _BOOKKEEPERS, _ALL),
    (Does.KEEP_BOOKS, r"transformers\.trainer", "evaluation_loop|_determine_best_metric"),
    (Does.CONVERT, _BOOKKEEPERS, "step"),
    (Does.FORWARD, r"torch\.(overrides|_tensor|utils\._device)|numpy|json|pprint|statistics|reprlib|dataclasses", _ALL),
    (Does.FORWARD, _TOKENIZERS, _ALL),
    (Does.FORWARD, r"transformers\.utils\.generic", "to_py_obj|<lambda>|<listcomp>"),
    (Does.FORWARD, "pandas|yaml|csv|string|tabulate", _ALL),
    (Does.SAVE_BY_ADDRESS, r"safetensors|huggingface_hub\.serialization|transformers\.modeling_utils", _ALL),
]

# A compiled method of any class claims to be in `builtins`, so those functions are known by identity.
REARRANGERS = (list, tuple, dict, enumerate, zip, reversed)
CONVERTERS = (print, float, int, bool, str, repr, format, round, abs, min, max, sum, sorted, len, any, all, divmod, set)
# These names only count on an object that is known to be a container or a tensor.
FILLS_A_CONTAINER = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault"}
CHANGES_A_CONTAINER = FILLS_A_CONTAINER | {"pop", "popitem", "popleft", "remove", "discard", "clear", "sort", "reverse"}
CHANGES_ONLY_VALUES = re.compile(r"(add|sub|mul|div|clamp|clip|zero|nan_to_num|masked_fill|clip_grad_(norm|value))_")
MOVES_FILES = re.compile(f"{_TIDIES}|rmdir|link|(sym|hard)link_to")
WRITES_A_TABLE = re.compile("to_(csv|json|parquet|feather|excel|pickle|markdown|string|html|latex)")
IF_FINITE = {"isnan": False, "isinf": False, "isposinf": False, "isneginf": False, "isfinite": True}
KEEPS_LAYOUT = re.compile(r"nan_to_num|clamp|clip|zeros_like|ones_like|where|masked_fill|detach|clone|is\w+|item")


@functools.lru_cache(maxsize=4096)
def look_up(module: str, name: str) -> Does:
    found = Does.NOTHING_KNOWN
    for does, modules, names in _TABLE:
        if re.fullmatch(rf"({modules})(\..*)?", module) and re.fullmatch(rf"(.*\.)?({names})", name):
            found |= does
    return found


def known_of(callee: Any) -> Does:
    return look_up(*identity_of(callee))


def known_of_frame(frame: FrameType) -> Does:
    return look_up(_module_of(frame.f_globals), frame.f_code.co_name)


def keeps_records(callee: Any) -> bool:
    """An object of a logger's class may be anything when it is called, such as one of click's commands."""
    does = known_of(callee)
    return Does.RECORD in does and Does.STEER not in does and (inspect.isroutine(callee) or isinstance(callee, type))


def identity_of(callee: Any) -> tuple[str, str]:
    """Returns its module and its qualified name. A wrapper that has copied another's module is known by its own."""
    code = code_of(callee)
    wrapped = _name_of_wrapped(code) if code else ""
    if code and wrapped in code.co_freevars:
        return identity_of(callee.__closure__[code.co_freevars.index(wrapped)].cell_contents)
    if code and has_source(callee) and "/lightning_utilities/" not in code.co_filename:
        module = _module_of(callee.__globals__)
    else:
        claimed = attribute_of(callee, "__module__")
        module = claimed if isinstance(claimed, str) else type(callee).__module__
        if _is_projects_file(module, getattr(sys.modules.get(module), "__dict__", {})):
            module = ""
    name = attribute_of(callee, "__name__" if isinstance(callee, np.ufunc) else "__qualname__")
    return module, name if isinstance(name, str) else f"{type(callee).__name__}.__call__"


def _name_of_wrapped(code: CodeType) -> str:
    """This tool's patches, and Accelerate's `on_main_process`, only stand for a function in their closure."""
    if code.co_name == "_inner" and code.co_filename.endswith("/accelerate/accelerator.py"):
        return "function"
    return "original" if sites.is_own(code.co_filename) else ""


def _module_of(module_globals: dict[str, Any]) -> str:
    name = str(module_globals.get("__name__"))
    return "" if _is_projects_file(name, module_globals) else name


def _is_projects_file(name: str, module_globals: dict[str, Any]) -> bool:
    """A project's own `wandb.py` or `statistics.py` is not the library of that name."""
    path = str(module_globals.get("__file__"))
    return path.endswith(f"/{name}.py") and sites.is_projects(path)
