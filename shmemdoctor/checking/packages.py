"""Keeps the tool's own cache: installs the Tritons and libraries that go first on a probe's path, and lists and clears.

They come from the user's package index. The user's environment is never changed.
"""

import contextlib
import importlib.util
import math
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from shmemdoctor.checking import machine
from shmemdoctor.checking.progress import Progress
from shmemdoctor.errors import InstallError, ShmemdoctorError, UsageError, require_linux
from shmemdoctor.healing import remembered
from shmemdoctor.store.cache import cache_folder
from shmemdoctor.system.locks import wait_for_lock

FOLDER = "packages"
OLDEST = Version("2.1")
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
_OFFLINE = re.compile(
    r"NewConnectionError|ConnectTimeout|ProxyError|SSLError|Name or service|name resolution|Connection (refused|reset)"
    r"|Failed to fetch|dns error|Read timed out",
    re.IGNORECASE,
)
_NOT_FOUND = re.compile(r"No matching distribution|No solution found")


def _installed() -> list[tuple[str, Version, Path]]:
    found = []
    for folder in _home().glob("*==*"):
        name, _, version = folder.name.partition("==")
        with contextlib.suppress(InvalidVersion):
            found.append((name, Version(version), folder))
    return sorted(found)


def provide(
    text: str, progress: Progress, *, built_with: Sequence[str] = (), environment: Mapping[str, str] | None = None
) -> Path:
    """Returns the folder that holds a requirement, without its dependencies. Only a whole install ever gets that name.

    A package that is `built_with` others is built from source beside them and the user's torch.
    """
    requirement = Requirement(text)
    if found := _stored(requirement):
        return found
    tools = [provide(tool, progress) for tool in built_with]
    with _exclusive():
        return _stored(requirement) or _install(requirement, progress, tools, environment or {})


def _newest_on_index(name: str) -> str | None:
    """Returns None if the index cannot be asked."""
    if importlib.util.find_spec("pip") is None:
        return None
    done = subprocess.run([*_pip(), "index", "versions", name, "--retries=1"], capture_output=True, text=True)
    found = re.match(r"\S+ \((\S+)\)", done.stdout)
    return found[1] if found else None


def _install(
    requirement: Requirement, progress: Progress, tools: Sequence[Path], environment: Mapping[str, str]
) -> Path:
    progress.note(f"downloading {requirement} into {_home()}")
    progress.working(f"installing {requirement}")
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=_home()) as draft:
        target = Path(draft, "package")
        path = os.pathsep.join(filter(None, [*map(str, tools), os.environ.get("PYTHONPATH")]))
        variables = {**os.environ, **environment, "PYTHONPATH": path, "TMPDIR": draft}
        options = ["--no-build-isolation"] if tools else ["--only-binary", "triton"]
        command = [*_installer(), "--no-deps", *options, "--target", str(target), str(requirement)]
        _run(command, variables, requirement, progress)
        version = next(target.glob("*.dist-info")).name.removesuffix(".dist-info").rpartition("-")[2]
        folder = _home() / f"{canonicalize_name(requirement.name)}=={version}"
        if not folder.exists():
            target.rename(folder)
    return folder


def _home() -> Path:
    return cache_folder() / FOLDER / f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}"


def _stored(requirement: Requirement) -> Path | None:
    wanted = canonicalize_name(requirement.name)
    matching = [folder for name, version, folder in _installed() if name == wanted and version in requirement.specifier]
    return matching[-1] if matching else None


@contextlib.contextmanager
def _exclusive() -> Iterator[None]:
    try:
        _home().mkdir(parents=True, exist_ok=True)
        lock = (_home() / ".lock").open("w")
    except OSError as error:
        raise InstallError(
            f"cannot write to the cache at {_home()}: {error.strerror}; SHMEMDOCTOR_CACHE_DIR moves it"
        ) from None
    with lock:
        wait_for_lock(lock, math.inf)
        for abandoned in _home().glob(".draft-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        yield


def _pip() -> list[str]:
    return [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir", "--no-input"]


def _installer() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [*_pip(), "install", "--no-user", "--retries=2"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--no-cache", "--python", sys.executable]
    raise InstallError("installing another version needs pip in this environment, or uv on the PATH")


def _run(command: list[str], environment: dict[str, str], requirement: Requirement, progress: Progress) -> None:
    lines = []
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                lines.append(line.strip())
                if re.match(r"\s*(Download|Installing|Building wheel)", line):
                    # An address may hold the user's credentials for the index.
                    progress.note("  " + re.sub(r"\S+://\S+/", "", line.strip()))
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        raise InstallError(f"cannot install {requirement}: {_reason(requirement, lines)}")


def _reason(requirement: Requirement, lines: list[str]) -> str:
    output = "\n".join(lines)
    if _OFFLINE.search(output):
        return "the package index cannot be reached; check the network and pip's index settings"
    if _NOT_FOUND.search(output):
        offered = re.search(r"from versions: ([^)]*)\)", output)
        choice = f"; for it, the index has: {offered[1]}" if offered else ""
        return f"there is no such version, or it has no wheel for {_PYTHON} on this system{choice}"
    errors = [line for line in lines if re.match(r"(\w*error)\b", line, re.IGNORECASE)]
    return re.sub(r"://[^/@\s]*@", "://", [*errors, *lines[-1:], "the installer failed"][0])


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
    require_linux()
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
        source = Path(spec.origin).read_text() if spec and spec.origin else ""
        if found := re.search(r"__version__ = ['\"](.+?)['\"]", source):
            return Version(found[1])
    return None


def _provide(specifier: str | None, progress: Progress) -> Toolchain:
    if specifier is None:
        newest = _newest_on_index("triton")
        specifier = newest and f"=={newest}"
    own = own_version()
    if specifier and own and own in SpecifierSet(specifier):
        return Toolchain(own)
    if specifier:
        folder = provide(f"triton{specifier}", progress)
    else:  # a stored Triton may not be the latest, and only installing tells which is
        with _exclusive():
            folder = _install(Requirement("triton"), progress, [], {})
    return Toolchain(Version(folder.name.partition("==")[2]), (str(folder),))


@dataclass(frozen=True)
class Stored:
    name: str
    bytes: int


def contents() -> list[Stored]:
    cache = cache_folder()
    heals = [Stored(_heal_text(built), size) for built, size in remembered.remembered()]
    found = sorted(heals, key=lambda one: one.name)
    for folder in cache.glob("footprints-*"):
        found.append(Stored(f"measurements ({folder.name})", machine.size_of(folder)))
    for folder in sorted(cache.glob("packages/*/*==*")):
        found.append(Stored(f"{folder.name} ({folder.parent.name})", machine.size_of(folder)))
    return found


def _heal_text(built: remembered.Built) -> str:
    arch = built.metadata["target"]["arch"]
    where = f"sm_{arch}" if isinstance(arch, int) else arch
    return f"heal: {built.metadata['name']} with {', '.join(built.heal.changes)} ({where})"


def clear() -> None:
    """Removes only what the tool made, since the user may keep other things in the folder."""
    cache = cache_folder()
    patterns = ("packages/*/.draft-*", "packages/*/*==*", "footprints-[0-9]*", "heals-[0-9]*")
    try:
        for folder in [found for pattern in patterns for found in cache.glob(pattern)]:
            # Renamed first, so that an interrupted removal leaves nothing that looks whole.
            draft = folder.with_name(f".draft-{folder.name.replace('==', '-')}")
            doomed = folder.rename(draft) if "==" in folder.name else folder
            shutil.rmtree(doomed)
    except OSError as error:
        raise ShmemdoctorError(f"cannot clear {cache}: {error.strerror}") from None
