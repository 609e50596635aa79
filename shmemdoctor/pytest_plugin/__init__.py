"""Adds `--shmem-device` to pytest. Every pytest beside this package loads it, so it imports next to nothing."""

from __future__ import annotations  # an old pytest lacks these types, and must still run without the flag

from collections.abc import Generator
from typing import Any

import pytest

from shmemdoctor.flags import Kind, flags_of
from shmemdoctor.system.starting import WORKER

_ONLY_LISTS = ("help", "version", "collectonly", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")
_PARSING: dict[Kind, dict[str, Any]] = {
    "switch": {"action": "store_true"},
    "off": {"action": "store_true"},
    "texts": {"action": "append"},
    "names": {"action": "append"},
    "paths": {"action": "append"},
    "seconds": {"type": float},
    "count": {"type": int},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("shmemdoctor", "shmemdoctor: check that each test's kernels can launch, with no GPU")
    for flag in flags_of("pytest"):
        how = _PARSING.get(flag.kind, {})
        if flag.metavar:
            how = {**how, "metavar": flag.metavar, "default": flag.default}
        text = (flag.pytest_help or flag.help).replace("%", "%%")
        group.addoption(f"--shmem-{flag.name}", dest=f"shmem_{flag.keyword}", help=text, **how)
        if flag.name == "device":
            text = "The same, on the devices of [tool.shmemdoctor], or else the default ones."
            group.addoption("--shmem", action="store_true", help=text)


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, Any, None]:
    options = early_config.known_args_namespace
    if (options.shmem or options.shmem_devices) and not any(getattr(options, name, None) for name in _ONLY_LISTS):
        options.cov_source = []  # no kernel runs, so pytest-cov's figures would mislead
        if not early_config.pluginmanager.has_plugin(WORKER):
            if not hasattr(pytest, "TestReport"):
                raise pytest.UsageError(f"shmemdoctor needs pytest 7 or later, not {pytest.__version__}")
            try:
                from shmemdoctor.pytest_plugin.controller import take_over
            except ModuleNotFoundError as error:
                from shmemdoctor.errors import lack_of_packages

                raise pytest.UsageError(lack_of_packages("shmemdoctor's check", error)) from None
            take_over(early_config, parser, args)
    yield
