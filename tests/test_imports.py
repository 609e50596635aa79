"""The import rules of the layout, which docs/contributing.md outlines. They have no exceptions."""

import ast
import graphlib
import subprocess
import sys

import pytest
from support import ROOT

PACKAGE = ROOT / "shmemdoctor"
BASE = {"_version", "errors", "files", "hooks", "model", "projects", "protocol", "redaction"}
API = {"__init__", "api", "checking", "environment", "explaining", "subjects"}
OUTER = {"report", "logs", "known_cases", "cuda", "runner", "devices", "gate", "analysis"}
INNER = {"languages", "languages.interface", "tensors", "source", "isolation", "analysis", "healing"}
SCRIPT = {"runtime", "examination", *INNER}
TRITON = {"languages.interface", "tensors", "source", "isolation", "analysis", "cuda.tools", "healing"}
PROBE = {"probe.suite", "probe.real_gpu", "probe.virtual_gpu", "probe.program"}
# What each part may import, besides itself. The longest name that matches a module is its part.
MAY_IMPORT = {
    "__main__": {"cli"},
    "cli": API | OUTER | BASE,
    "pytest_plugin": {"cli"} | API | OUTER | BASE,
    **{name: {"runtime", "languages"} | API | OUTER | BASE for name in API},
    "report.commands": {"report", "report.formats", "devices", "logs"} | BASE,
    "report.formats": {"report", "report.text", "report.content", "analysis"} | BASE,
    "report.text": {"report", "report.content", "analysis"} | BASE,
    "report.content": {"report", "analysis"} | BASE,
    "report": {"analysis"} | BASE,
    "logs": {"known_cases", "devices"} | BASE,
    "known_cases": {"runner", "devices"} | BASE,
    "cuda": {"cuda.tools", "runner", "analysis", "sandbox", "isolation"} | BASE,
    "cuda.tools": BASE,
    "runner": {"sandbox", "devices", "analysis", "patching", "healing"} | BASE,
    "patching": {"analysis"} | BASE,
    "probe": {"sandbox"} | PROBE | SCRIPT | BASE,
    "probe.suite": {"probe.virtual_gpu", "probe.program"} | SCRIPT | BASE,
    "probe.real_gpu": {"probe.virtual_gpu", "probe.program"} | SCRIPT | BASE,
    "probe.virtual_gpu": {"probe.program"} | SCRIPT | BASE,
    "probe.program": {"sandbox"} | SCRIPT | BASE,
    "runtime": SCRIPT | BASE,
    "healing": {"ptx", "source"} | BASE,
    "examination": INNER | BASE,
    "languages": {"languages.interface"},
    "languages.inductor": {"languages.triton"} | TRITON | BASE,
    "languages.tilelang": TRITON | BASE,
    "languages.helion": {"languages.triton"} | TRITON | BASE,
    "languages.triton": TRITON | BASE,
    "languages.cute": TRITON | BASE,
    "languages.interface": {"analysis", "source", "isolation"} | BASE,
    **dict.fromkeys(("devices", "gate", "tensors", "source", "isolation"), BASE),
    "sandbox": {"isolation"} | BASE,
    "analysis": {"model"},
    "redaction": {"projects"},
    "files": {"model", "errors", "projects", "redaction"},
    "protocol": {"model"},
    **dict.fromkeys(("model", "errors", "projects", "hooks", "ptx", "_version"), frozenset()),
}
for name in ("cli", "pytest_plugin", *API):
    MAY_IMPORT[name] |= {part for part in MAY_IMPORT if part.startswith("report.")}
MOST_MODULES_IN_A_FOLDER = 13


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def part_of(module):
    return max((part for part in MAY_IMPORT if f"{module}.".startswith(f"{part}.")), key=len)


def imports_in(node):
    """Lazy imports count, and those for the type checker alone do not."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child)


def own_module(name):
    name = name.removeprefix("shmemdoctor").lstrip(".")
    return name if name in MODULES else name.rpartition(".")[0] or "__init__"


IMPORTS = {module: set(imports_in(ast.parse(path.read_text()))) for module, path in MODULES.items()}
OWN = {module: {own_module(n) for n in names if n.startswith("shmemdoctor")} for module, names in IMPORTS.items()}


def importers_of(*libraries):
    return {module for module, names in IMPORTS.items() if any(n.partition(".")[0] in libraries for n in names)}


def outside(modules, *folders):
    assert modules
    return {module for module in modules if not f"{module}.".startswith(tuple(f"{name}." for name in folders))}


def test_imports_point_down():
    pairs = [(module, other) for module, others in OWN.items() for other in others]
    assert [(a, b) for a, b in pairs if part_of(b) not in {part_of(a), *MAY_IMPORT[part_of(a)]}] == []


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(OWN).static_order())) == len(MODULES)


def test_only_the_languages_and_the_healer_import_triton():
    assert outside(importers_of("triton"), "languages.triton", "healing") == set()


def test_only_what_runs_beside_a_script_imports_torch():
    allowed = (
        "probe",
        "languages.triton",
        "languages.inductor",
        "languages.tilelang",
        "languages.helion",
        "languages.cute",
        "tensors",
        "source",
        "runtime",
        "healing.inductor_hooks",
        "devices.rocm",
    )
    assert outside(importers_of("torch", "numpy"), *allowed) == set()


def test_only_the_front_end_imports_a_terminal_library():
    assert outside(importers_of("typer", "rich"), "cli", "report") == set()


def test_analysis_is_pure():
    assert [module for module in importers_of("os", "subprocess") if part_of(module) == "analysis"] == []


def test_the_hooks_need_only_the_standard_library():
    names = {name for module, names in IMPORTS.items() if part_of(module) == "hooks" for name in names}
    assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names


def test_no_folder_is_a_heap():
    sizes = {path.parent: len(list(path.parent.glob("*.py"))) - 1 for path in MODULES.values()}
    assert {folder for folder, size in sizes.items() if size > MOST_MODULES_IN_A_FOLDER} == set()


@pytest.mark.parametrize("command", ["--help", "devices", "cases", "explain"])
def test_the_light_commands_load_nothing_heavy(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "shmemdoctor", command],
        input="CUDA out of memory",
        capture_output=True,
        text=True,
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in loaded
    assert not loaded & {"torch", "triton", "numpy", "psutil"}
