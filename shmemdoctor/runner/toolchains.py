"""Works out which Triton, and which other packages, go first on a probe's path."""

import contextlib
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from shmemdoctor.errors import UsageError
from shmemdoctor.runner import machine, packages
from shmemdoctor.runner.progress import Progress

OLDEST = Version("2.1")


@dataclass(frozen=True)
class Toolchain:
    version: Version | None = None
    """None stands for whatever Triton the environment has."""
    paths: tuple[str, ...] = ()

    @property
    def can_execute(self) -> bool:
        return self.version is None or self.version.major >= 3


def toolchains_for(names: Sequence[str], progress: Progress) -> list[Toolchain]:
    """Returns them oldest first. All names are checked before anything is downloaded."""
    specifiers = [specifier_of(name) for name in names]
    if not specifiers:
        return [Toolchain()]
    machine.require_linux()
    found = {toolchain.version or OLDEST: toolchain for toolchain in (_provide(one, progress) for one in specifiers)}
    return [found[version] for version in sorted(found)]


def specifier_of(name: str) -> str | None:
    """Returns a PEP 440 specifier, or None for the latest."""
    name = name.strip().lower().removeprefix("v")
    if name == "latest":
        return None
    if not re.fullmatch(r"\d+\.\d+(\.\d+(\.post\d+|rc\d+)?)?", name):
        raise UsageError(f"a Triton version looks like 3.4, 3.4.0 or latest, not {name!r}")
    if Version(name) < OLDEST:
        raise UsageError(f"Triton {name} is not supported: the oldest is {OLDEST}")
    return f"=={name}.*" if name.count(".") == 1 else f"=={name}"


def own_version() -> Version | None:
    """Returns the version of the Triton that a probe gets by itself, without importing it."""
    with contextlib.suppress(OSError, ValueError):
        spec = importlib.util.find_spec("triton")
        if (
            spec
            and spec.origin
            and (found := re.search(r"__version__ = ['\"](.+?)['\"]", Path(spec.origin).read_text()))
        ):
            return Version(found[1])
    return None


def _provide(specifier: str | None, progress: Progress) -> Toolchain:
    if specifier is None and (newest := packages.newest_on_index("triton")):
        specifier = f"=={newest}"
    if specifier and (own := own_version()) and own in SpecifierSet(specifier):
        return Toolchain(own)
    folder = (
        packages.provide(f"triton{specifier}", progress) if specifier else packages.provide_newest("triton", progress)
    )
    return Toolchain(Version(folder.name.partition("==")[2]), (str(folder),))
