"""Finds how a file's package asks for a GPU's shared memory, or else adds a function that does, with its imports."""

import ast
import contextlib
import functools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shmemdoctor.patching.source_files import SourceFile, Splice, UnpatchableError, import_root, names_bound_by
from shmemdoctor.source.syntax import called_name

HELPER = "_max_shared_memory"
# Triton's figure is the one that a launch is held to, on AMD too, and torch has none before 2.7. Asking takes
# milliseconds, and torch.compile can trace neither that, nor `functools.cache` without a warning.
_HELPER = f"""\
_SHARED_MEMORY_OF = {{None: float("inf")}}  # by device index, which a CPU tensor lacks


@torch.compiler.assume_constant_result
def {HELPER}(index):
\tif index not in _SHARED_MEMORY_OF:
\t\tproperties = triton.runtime.driver.active.utils.get_device_properties(index)
\t\t_SHARED_MEMORY_OF[index] = properties["max_shared_mem"]
\treturn _SHARED_MEMORY_OF[index]"""
_OF_DRIVER = re.compile(r"max_shared_mem(ory_per_block\w*)?\b")
_OF_TORCH = "shared_memory_per_block"
_NEEDED = ("torch", "triton")
_IMPORTS = (ast.Import, ast.ImportFrom)
_NOT_IMPORTED = ("tests", "test", "benchmarks", "examples", "third_party")


class OwnQuery(NamedTuple):
    """Names a function of the package that gives the bytes for a device's index."""

    module: str
    name: str


@functools.cache
def own_query(file: SourceFile) -> OwnQuery | None:
    """Looks in the file, then in what it imports, and then in the package's folders around it."""
    root = import_root(file.path)
    imported = [node.module for node in file.tree.body if isinstance(node, ast.ImportFrom) and not node.level]
    folders = [folder for folder in file.path.parents if root in folder.parents]
    near = [path for folder in folders for pattern in ("*.py", "*/*.py") for path in sorted(folder.glob(pattern))]
    modules = {path: ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__") for path in near}
    package = folders[-1].name if folders else ""

    def importers(path: Path) -> list[str]:
        return [name for name in imported if name and f"{modules.get(path)}.".startswith(f"{name}.")]

    shared = (path for path in modules if importers(path) or "util" in modules[path])
    others = sorted((path for path in shared if path.parent.name not in _NOT_IMPORTED), key=lambda p: not importers(p))
    for path in (file.path, *others):
        for function in _queries_in(path, package):
            exporter = next((name for name in importers(path) if _exports(root, name, function.name)), None)
            if path == file.path or exporter or not _leads_to(file.path, path, root):
                return OwnQuery(exporter or modules.get(path, ""), function.name)
    return None


def _leads_to(target: Path, start: Path, root: Path) -> bool:
    """Tells whether importing one file imports the other. A program that passes may only have had the lucky order."""
    reached = [start, *(folder / "__init__.py" for folder in start.parents if folder not in target.parents)]
    for path in reached:
        with contextlib.suppress(UnpatchableError):
            new = {one for one in _files_imported_by(SourceFile(path), root) if one.is_file()}
            reached += new.difference(reached)
    return target in reached


def _files_imported_by(file: SourceFile, root: Path) -> Iterator[Path]:
    """Yields each that an import outside of a function may mean, with the packages on its way."""
    for node in ast.walk(file.tree):
        if isinstance(node, _IMPORTS) and not any(isinstance(one, ast.FunctionDef) for one in file.around(node)):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                folder = file.path.parents[level - 1] if level else root
                for part in filter(None, f"{module}.{alias.name}".split(".")):
                    folder /= part
                    yield from (folder.with_suffix(".py"), folder / "__init__.py")


def _exports(root: Path, package: str, name: str) -> bool:
    with contextlib.suppress(UnpatchableError):
        return name in SourceFile(root.joinpath(*package.split("."), "__init__.py")).global_names
    return False


def _queries_in(path: Path, package: str) -> Iterator[ast.FunctionDef]:
    with contextlib.suppress(OSError, UnpatchableError):
        if b"shared_mem" in path.read_bytes():
            functions = (one for one in SourceFile(path).tree.body if isinstance(one, ast.FunctionDef))
            yield from (one for one in functions if _is_query(one) and _packages_of(one) <= {package, *_NEEDED})


def _packages_of(function: ast.FunctionDef) -> set[str]:
    """A function that was copied from another library may still import that, which not every user has."""
    imports = (node for node in ast.walk(function) if isinstance(node, _IMPORTS) and not getattr(node, "level", 0))
    return {(getattr(node, "module", None) or node.names[0].name).partition(".")[0] for node in imports}


def _is_query(function: ast.FunctionDef) -> bool:
    """Tells whether it returns the figure itself, for any GPU, and quickly enough to be asked at every launch."""
    parameters, last = [one.arg for one in (*function.args.args, *function.args.kwonlyargs)], function.body[-1]
    is_of_a_device = len(parameters) == 1 and re.search("dev|gpu|idx|index", parameters[0])
    if not is_of_a_device or not isinstance(last, ast.Return):
        return False
    assignments = (node for node in function.body if isinstance(node, ast.Assign))
    values = {getattr(node.targets[0], "id", ""): node.value for node in assignments}
    value = last.value
    while isinstance(value, ast.Call) and called_name(value) == "int" and value.args:
        value = value.args[0]
    value = values.get(value.id) if isinstance(value, ast.Name) else value
    is_cached = any("cache" in ast.unparse(one) for one in function.decorator_list)
    match value:
        case ast.Call(ast.Name("getattr"), [_, ast.Constant(name), ast.Attribute(_, on_amd)]):
            return (name, on_amd) == (f"{_OF_TORCH}_optin", _OF_TORCH)  # ROCm's torch lacks the first
        case ast.Subscript(_, ast.Constant(str(name))) | ast.Call(ast.Attribute(_, name)):
            return is_cached and bool(_OF_DRIVER.search(name))
    return False


def additions_for(file: SourceFile, splices: Sequence[Splice]) -> list[Splice]:
    """Returns the imports and the function that the edits need, unless the file has them."""
    code = re.sub("#.*", "", "\n".join(splice.text for splice in splices))
    opening = _opening_of(file, min(splice.start for splice in splices))
    imports = [node for node in opening if isinstance(node, _IMPORTS)] or opening
    running = (node for node in opening if "TYPE_CHECKING" not in ast.unparse(getattr(node, "test", node)))
    bound = names_bound_by(part for node in running for part in ast.walk(node) if isinstance(part, _IMPORTS))
    helper = ""
    if f"{HELPER}(" in code and HELPER not in file.global_names:
        helper = re.sub(r'"(\w+)"', lambda found: file.literal(found[1]), _HELPER).replace("\t", file.step)
    wanted = (name for name in _NEEDED if re.search(rf"(?<![\w.]){name}\.", code + helper))
    added = [_import_of(file, imports, name) for name in wanted if name not in bound]
    query = own_query(file)
    if query and f"{query.name}(" in code and query.name not in file.global_names:
        added.append(_import_from(file, imports, query))
    if helper:
        end = _after(file, opening)
        blank = re.match(r"([ \t]*\r?\n)*", file.text[end:])
        gap = 2 - min(2, blank[0].count("\n") if blank else 0)
        added.append(Splice(end, end, f"\n{helper}\n" + "\n" * gap))
    # One splice for each place keeps their order.
    places = dict.fromkeys(splice[:2] for splice in added)
    return [Splice(*place, "".join(one.text for one in added if one[:2] == place)) for place in places]


def _opening_of(file: SourceFile, first_edit: int) -> list[ast.stmt]:
    """Returns the statements that import something, also under a condition, up to the first definition after one."""
    opening: list[ast.stmt] = []
    for node in (node for node in file.tree.body if file.span(node)[1] <= first_edit):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            if opening:
                break
        elif any(isinstance(part, _IMPORTS) for part in ast.walk(node)):
            opening.append(node)
    return opening


def _after(file: SourceFile, statements: Sequence[ast.stmt]) -> int:
    if not statements:
        raise UnpatchableError("its file imports nothing before the launch, so there is no place to ask for the GPU")
    return file.line_start((statements[-1].end_lineno or 0) + 1)


def _import_of(file: SourceFile, imports: Sequence[ast.stmt], name: str) -> Splice:
    """It goes before the first import of another package that does not come earlier in the alphabet."""

    def is_later(node: ast.stmt) -> bool:
        module = node.names[0].name if isinstance(node, ast.Import) else getattr(node, "module", None) or "~"
        is_pythons = module.partition(".")[0] in sys.stdlib_module_names
        return not is_pythons and file.indent_of(node) == "" and (module > name or not isinstance(node, ast.Import))

    later = next(filter(is_later, imports), None)
    at = file.line_start(later.lineno) if later else _after(file, imports)
    return Splice(at, at, f"import {name}\n")


def _import_from(file: SourceFile, imports: Sequence[ast.stmt], query: OwnQuery) -> Splice:
    same = next((one for one in imports if isinstance(one, ast.ImportFrom) and one.module == query.module), None)
    if same and not same.level and same.names[0].name != "*":
        later = next((one for one in same.names if one.name > query.name), None)
        near = later or same.names[-1]
        indent, (start, end) = file.indent_of(near), file.span(near)
        separator = ", " if indent is None else f",\n{indent}"
        return Splice(start, start, query.name + separator) if later else Splice(end, end, separator + query.name)
    package = query.module.partition(".")[0]
    own = [one for one in imports if isinstance(one, ast.ImportFrom) and f"{one.module}.".startswith(f"{package}.")]
    after = next((one for one in own if str(one.module) > query.module), None)
    at = file.line_start(after.lineno) if after else _after(file, own or imports)
    return Splice(at, at, f"from {query.module} import {query.name}\n")
