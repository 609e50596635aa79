"""The names by which other programs reach this one."""

import importlib.metadata
import io
import json
import pkgutil
import re
import subprocess
import sys
import typing

import pytest
from support import ROOT

import shmemdoctor

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", shmemdoctor.__all__)
def test_each_public_name_loads(name):
    assert getattr(shmemdoctor, name)


def test_no_module_hides_a_public_name():
    assert not {module.name for module in pkgutil.iter_modules(shmemdoctor.__path__)} & set(shmemdoctor.__all__)


def test_the_records_that_the_api_returns_are_public():
    assert isinstance(shmemdoctor.explain(io.BytesIO(b"")), shmemdoctor.Explanation)
    assert typing.get_type_hints(shmemdoctor.Run)["gaps"] == tuple[shmemdoctor.Notice, ...]


def test_the_manual_and_the_package_list_the_same_functions():
    documented = re.findall(r"^(\w+)\(", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(documented) == [name for name in shmemdoctor.__all__ if name[0].islower()]


def test_the_command_and_the_pytest_plugin_load():
    points = {point.group: point for point in importlib.metadata.distribution("shmemdoctor").entry_points}
    assert (points["console_scripts"].value, points["pytest11"].value) == (
        "shmemdoctor.cli:main",
        "shmemdoctor.pytest_plugin",
    )
    assert callable(points["console_scripts"].load())
    assert callable(points["pytest11"].load().pytest_addoption)


def test_the_schema_module_prints_the_published_schema():
    printed = subprocess.check_output([sys.executable, "-m", "shmemdoctor.report.json_report"])
    assert json.loads(printed) == json.loads((ROOT / "docs/report.schema.json").read_text())


def test_installing_leaves_any_build_of_torch_and_triton_alone():
    from packaging.requirements import Requirement
    from support import ROOT

    from shmemdoctor.store.files import read_toml

    needs = {one.name: one for one in map(Requirement, read_toml(ROOT / "pyproject.toml")["project"]["dependencies"])}
    assert not [name for name in needs if "triton" in name]
    assert all(needs["torch"].specifier.contains(one) for one in ("2.6.0a0+ecf3bae40a.nv25.1", "2.7.1+rocm6.3"))
