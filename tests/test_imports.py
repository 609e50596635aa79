"""The import rules of the layout, which docs/contributing.md outlines. They have no exceptions."""

import ast
import graphlib
import subprocess
import sys

import pytest
from support import ROOT

from shmemdoctor.languages import NAMES, all_abilities

pytestmark = pytest.mark.quick
PACKAGE = ROOT / "shmemdoctor"
# A package may import those in the rows below its own. Those in one row may not import each other.
LAYERS = [
    {"__main__", "pytest_plugin"},
    {"cli"},
    {"__init__"},
    {"api", "environment"},
    {"report"},
    {"explaining"},
    {"known_cases", "cuda", "engines"},
    {"checking", "probe"},
    {"devices", "patching", "project", "virtual_gpu"},
    {"program"},
    {"running"},
    {"examination", "sandbox"},
    {"languages"},
    {"healing", "made_up"},
    {"analysis", "ptx", "source", "tensors", "protocol"},
    {"store", "options"},
    {"system", "model"},
    {"errors", "flags", "_version"},
]
# Any Python may load these by their paths, even one that lacks this package.
STANDALONE = {f"system.{name}" for name in ("startup.sitecustomize", "gpu_tool", "outlets", "overlay", "shortcut")}
ROW = {package: row for row, packages in enumerate(LAYERS) for package in packages}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def part_of(module):
    return module.partition(".")[0]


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
    crossing = [(a, b) for a, b in pairs if part_of(a) != part_of(b)]
    assert [(a, b) for a, b in crossing if ROW[part_of(b)] <= ROW[part_of(a)]] == []


def test_a_language_imports_no_other_but_the_triton_that_it_generates():
    languages = {name: {m for m in MODULES if m.startswith(f"languages.{name}.")} for name in NAMES}
    used = {(a, b) for a, own in languages.items() for b, theirs in languages.items() for m in own if OWN[m] & theirs}
    assert {(a, b) for a, b in used if a != b} == {("inductor", "triton"), ("helion", "triton")}


def test_only_the_probe_and_a_running_job_load_a_language():
    importers = {module for module, others in OWN.items() if any(part_of(other) == "languages" for other in others)}
    inner = ("languages", "examination", "program", "virtual_gpu", "probe", "running")
    outer = outside(importers, *inner)
    assert {other for module in outer for other in OWN[module] if other.startswith("languages.")} == set()


@pytest.mark.parametrize(
    ("part", "allowed"),
    [
        ("ptx", set()),
        ("analysis", {"model"}),
        ("healing", {"ptx", "source", "store", "system", "model", "errors"}),
        ("sandbox", {"protocol", "system", "model", "errors"}),
    ],
)
def test_the_parts_that_must_stand_alone_do(part, allowed):
    used = {part_of(other) for module, others in OWN.items() if part_of(module) == part for other in others}
    assert used - {part} <= allowed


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
        "running",
        "program",
        "virtual_gpu",
        "made_up",
        "healing.inductor_hooks",
        "healing.static_launcher",
        "devices.rocm",
        "engines.drivers",
    )
    assert outside(importers_of("torch", "numpy"), *allowed) == set()


def test_only_the_front_end_imports_a_terminal_library():
    assert outside(importers_of("typer", "rich"), "cli", "report") == set()


def test_a_driver_imports_nothing_of_this_package():
    assert {
        other for module, others in OWN.items() if module.startswith("engines.drivers") for other in others
    } == set()


def test_analysis_is_pure():
    assert [module for module in importers_of("os", "subprocess") if part_of(module) == "analysis"] == []


@pytest.mark.parametrize("language", NAMES)
def test_the_healer_needs_only_the_standard_library_and_the_jobs_compiler(language):
    hooks = all_abilities()[language].healing_hooks.values()
    pending = {"running.attach", *(own_module(hook.partition(":")[0]) for hook in hooks)}
    reached, beyond_healing = set(), {"store.fixes", "running.edits"}
    while pending:
        reached |= pending
        pending = {other for module in pending for other in OWN[module]} - reached - beyond_healing
    brought = {"tilelang": ("tilelang", "tvm", "tvm_ffi", "psutil"), "cute": ("cutlass", "cuda")}  # by its own install
    allowed = {*sys.stdlib_module_names, "shmemdoctor", "torch", "triton", *brought.get(language, ())}
    assert "healing.healer" in reached
    assert {(one, name) for one in reached for name in IMPORTS[one] if name.partition(".")[0] not in allowed} == set()


def test_the_hooks_need_only_the_standard_library():
    names = {name for module, names in IMPORTS.items() if module in STANDALONE for name in names}
    assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names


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
