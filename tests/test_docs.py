"""The manual's commands, run as it shows them, in a small project that has the files which they name."""

import importlib.metadata
import itertools
import os
import re
import runpy
import shutil
import subprocess
import sys
import textwrap

import pytest
import typer.main
from support import ROOT, make_project

from shmemdoctor.cli import app
from shmemdoctor.cuda import binaries
from shmemdoctor.project.settings import find_settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HAS_THE_MANUALS_TRITON = importlib.metadata.version("triton") == "3.8.0"
FAILING_SCRIPTS = ("layer-norm-bwd/standalone.py", "docs/examples/matmul.py")
DOWNLOADS = re.compile(r"--triton|--as-reported")
CUDA = "__global__ void k(float* x) { __shared__ float t[64]; t[threadIdx.x] = *x; __syncthreads(); *x = t[1]; }"


def blocks_in(page, languages):
    found = re.findall(rf"^ *```(?:{languages})\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
    return list(map(textwrap.dedent, found))


def examples():
    """Yields each block of commands, with the lines that the text block after it says that they print."""
    for page in PAGES:
        blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        for number, ((language, block), after) in enumerate(itertools.pairwise([*blocks, ("", "")]), 1):
            lines = (
                re.sub(r"^\W*run: |^pip install .*? && ", "", line) for line in block.replace("|\n", "| ").splitlines()
            )
            commands = [line for line in lines if re.match(r"shmemdoctor |pytest .*--shmem", line)]
            marks = [pytest.mark.download, pytest.mark.exhaustive] if DOWNLOADS.search(block) else []
            if commands and language in ("sh", "yaml"):
                shown = after[1].splitlines() if after[0] == "text" else []
                yield pytest.param(commands, shown, id=f"{page.stem}-{number}", marks=marks)


@pytest.fixture
def project(tmp_path):
    make_project(tmp_path)
    (settings,) = blocks_in(ROOT / "docs/shipping.md", "toml")
    with (tmp_path / "pyproject.toml").open("a") as file:
        file.write(settings)
    shutil.copytree(ROOT / "cases", tmp_path / "cases")
    shutil.copytree(ROOT / "docs/examples", tmp_path / "docs/examples")
    shutil.copytree(ROOT / "cases/dynamic-shared-opt-in", tmp_path / "my-cases/my-case")
    (tmp_path / "mypackage").mkdir()
    (tmp_path / "mypackage/bench.py").write_text("from mylib import Product, pair\nProduct.apply(*pair())")
    (tmp_path / "train.log").write_text(
        "OutOfResources: out of resource: shared memory, Required: 254208, Hardware limit: 101376."
    )
    (tmp_path / "fixes.toml").write_text("format = 1")
    (tmp_path / "kernels.cu").write_text(CUDA)
    (tmp_path / "libmine.so").write_bytes(binaries.compile_source(CUDA, "sm_89").cubin)
    return tmp_path


def shell(command, folder):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    environment = {**inherited, "PATH": path, "GITHUB_STEP_SUMMARY": "summary.md"}
    command = command if shutil.which("jq") else command.partition("| ")[0]
    return subprocess.run(
        ["bash", "-o", "pipefail", "-c", command], cwd=folder, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(("commands", "shown"), list(examples()))
def test_the_commands_work(project, commands, shown):
    printed = []
    for command in commands:
        done = shell(command, project)
        shows_a_failure = any(script in command for script in FAILING_SCRIPTS) and " --fixes " not in command
        assert done.returncode == shows_a_failure, f"{command}\n{done.stdout}\n{done.stderr}"
        printed += done.stdout.splitlines()
    if shown and not HAS_THE_MANUALS_TRITON:
        pytest.skip("the commands work, but the figures that the manual shows are those of Triton 3.8.0")
    assert set(shown) <= set(printed)


def test_the_readme_leads_from_a_log_to_a_confirmed_fix(project):
    shutil.copy(project / "cases/layer-norm-bwd/standalone.py", project / "train.py")
    (project / "fixes.toml").unlink()
    commands = "".join(blocks_in(ROOT / "README.md", "console")[:2]).splitlines()
    results = [shell(command, project) for command in commands]
    assert [done.returncode for done in results] == [0, 1, 1, 0, 1]
    assert all(re.search(r"No CUDA GPUs|NVIDIA driver|not compiled with CUDA", results[n].stderr) for n in (1, 4))


@pytest.mark.skipif(not HAS_THE_MANUALS_TRITON, reason="the figures are those of 3.8.0")
def test_the_picture_shows_what_is_printed_today(monkeypatch):
    def words_in(svg):
        return "".join(re.findall(r"<text[^>]*>([^<]*)", svg))

    monkeypatch.chdir(ROOT)
    assert words_in(runpy.run_path("docs/picture.py")["picture"]()) == words_in((ROOT / "docs/check.svg").read_text())


def test_the_python_example_runs(project):
    (project / "example.py").write_text(blocks_in(ROOT / "docs/api.md", "python")[0])
    assert shell("python example.py", project).returncode == 0


def test_the_settings_example_is_valid(tmp_path):
    (tmp_path / "pyproject.toml").write_text(blocks_in(ROOT / "docs/settings.md", "toml")[0])
    assert len(find_settings(tmp_path).scripts) == 4


def test_every_flag_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    commands = typer.main.get_command(app).commands.values()
    flags = {
        flag for command in commands for parameter in command.params for flag in parameter.opts if flag.startswith("--")
    }
    assert len(flags) > 20
    assert [flag for flag in flags if not re.search(rf"{flag}\b(?!-)", manual)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_starts_from_an_example(page):
    is_guide = page.name in ("crashed.md", "shipping.md")  # their first step has it
    sections = page.read_text().split("\n## ")
    assert "```" in sections[1 if is_guide else 0]


def test_the_table_of_languages_is_what_they_declare():
    table = runpy.run_path(str(ROOT / "docs/languages.py"))["table"]()
    assert table in (ROOT / "docs/languages.md").read_text()
