"""Adds `--shmem-device` to pytest. Every pytest beside this package loads it, so it imports next to nothing."""

from __future__ import annotations  # an old pytest lacks these types, and must still run without the flag

from collections.abc import Generator
from typing import Any

import pytest

from shmemdoctor.system.starting import WORKER

_ONLY_LISTS = ("help", "version", "collectonly", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup(
        "shmemdoctor", "shmemdoctor: check that each test's kernels can launch, with no GPU"
    ).addoption
    add(
        "--shmem-device",
        action="append",
        metavar="GPU",
        help="Run the tests on this virtual GPU. Repeat it, or use commas.",
    )
    add(
        "--shmem", action="store_true", help="The same, on the devices of [tool.shmemdoctor], or else the default ones."
    )
    add("--shmem-triton", action="append", metavar="VERSION", help="Measure with this Triton.")
    add("--shmem-tune", action="append", metavar="NAME", help="A constexpr that is safe to make smaller.")
    add("--shmem-ignore", action="append", metavar="KERNEL", help="A kernel, or a pattern, that does not count.")
    add("--shmem-headroom", metavar="SIZE", help="What each launch must leave free: 4096, 4KiB or 10%%.")
    add("--shmem-baseline", metavar="FILE", help="Fail only on what is new or has grown since this baseline.")
    add("--shmem-write-baseline", metavar="FILE", help="Record what is found as known.")
    add("--shmem-max-growth", metavar="SIZE", help="How far a launch may grow past the baseline. Default: 10%%.")
    add("--shmem-fixes", metavar="FILE", help="Check with these fixes applied.")
    add("--shmem-config", metavar="FILE", help="Read [tool.shmemdoctor] from this file.")
    add("--shmem-no-config", action="store_true", help="Read no settings file.")
    add("--shmem-allow-write", action="append", metavar="PATH", help="Let the tests really change this file or folder.")
    add("--shmem-allow-network", action="store_true", default=None, help="Let the tests upload, and reach services.")
    add("--shmem-no-sandbox", action="store_true", help="Let the tests change anything, with values that are made up.")
    add("--shmem-quick", action="store_true", help="Stop at each launch's first fit; compile no binary.")
    add("--shmem-confirm", action="store_true", help="Compile every fitting config to a binary.")
    add("--shmem-verbose", action="store_true", help="Show the launches that fit too, and every config and buffer.")
    add("--shmem-format", metavar="FORMAT", help="Also write the report, in any format of `shmemdoctor check`.")
    add("--shmem-output", metavar="FILE", help="Write that report here, not to standard output.")
    add("--shmem-jobs", type=int, metavar="N", help="Compile at most N kernels at once.")
    add("--shmem-timeout", type=float, metavar="SECONDS", help="Time for each test (default 600) and compile (120).")


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, Any, None]:
    options = early_config.known_args_namespace
    if (options.shmem or options.shmem_device) and not any(getattr(options, name, None) for name in _ONLY_LISTS):
        options.cov_source = []  # no kernel runs, so pytest-cov's figures would mislead
        if not early_config.pluginmanager.has_plugin(WORKER):
            if not hasattr(pytest, "TestReport"):
                raise pytest.UsageError(f"shmemdoctor needs pytest 7 or later, not {pytest.__version__}")
            from shmemdoctor.pytest_plugin.controller import take_over

            take_over(early_config, parser, args)
    yield
