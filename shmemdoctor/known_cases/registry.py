"""Loads and validates cases. A case is a folder with a manifest and an ordinary GPU script."""

import importlib.util
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path

from shmemdoctor.devices import find_device
from shmemdoctor.errors import ManifestError, UnknownCaseError, UnknownDeviceError, UsageError, suggestion
from shmemdoctor.model import CaseNote, Device
from shmemdoctor.store.files import read_toml
from shmemdoctor.store.tables import Table

FORMAT = 1
_RANGE = r"(?:[=!]= *\d+(?:\.\d+)*\.\*|(?:[=!<>]=|[<>]|~=(?= *\d+\.)) *\d+(?:\.\d+)*(?:(?:\.post|\.dev|rc|a|b)\d+)?)"
_MANIFEST = "case.toml"
_TEXTS = ("title", "source", "cause", "fix")
_VERDICTS = ("fits", "fails", "broken")


@dataclass(frozen=True)
class Expected:
    device: Device
    triton: str
    """It holds for these versions, given as a PEP 440 specifier. An empty one means all."""
    verdict: str
    kernels: dict[str, str]

    def applies_to(self, triton: str | None) -> bool:
        from packaging.specifiers import SpecifierSet  # slow to import, and `cases` does not need it

        return triton is None or SpecifierSet(self.triton).contains(triton, prereleases=True)


@dataclass(frozen=True)
class Reported:
    """Describes what the reporter had, and saw."""

    device: Device
    triton: str
    """This is empty where the failure does not depend on Triton."""
    packages: tuple[str, ...]
    built: tuple[str, ...]
    """These packages have no wheel, and are built beside the user's torch."""
    built_with: tuple[str, ...]
    build_environment: dict[str, str]
    tune: tuple[str, ...]
    required: int | None
    available: int | None
    error: str
    way_out: str


@dataclass(frozen=True)
class Signs:
    """Describes how `explain` knows the case in a log."""

    kinds: tuple[str, ...]
    kernels: tuple[str, ...]
    libraries: tuple[str, ...]
    errors: tuple[str, ...]
    """These topics of the recognisers match a case that is about an error, in whatever kernel."""
    words: tuple[str, ...]
    """If there are any, one of them must also be in or near the error."""


@dataclass(frozen=True)
class Case:
    name: str
    folder: Path
    kind: str
    title: str
    source: str
    cause: str
    fix: str
    device: Device
    """This device shows the failure."""
    tune: tuple[str, ...]
    uses_torch_compile: bool
    rtol: float
    atol: float
    expected: tuple[Expected, ...]
    reported: Reported | None
    signs: Signs

    @property
    def reported_script(self) -> Path:
        return self.folder / "reported.py"

    @property
    def lacks_library(self) -> bool:
        return self.kind == "tilelang" and importlib.util.find_spec("tilelang") is None

    @property
    def script(self) -> Path:
        return self.folder / "standalone.py"

    @property
    def note(self) -> CaseNote:
        return CaseNote(self.name, self.title, self.source, self.cause, self.fix)


def load_cases(folders: Iterable[str | Path] = ()) -> tuple[Case, ...]:
    """Returns the cases that ship with the tool, then those in `folders`. Each is one case, or a folder of them."""
    found: dict[str, Case] = {}
    for root in (_shipped(), *map(Path, folders)):
        for folder in _case_folders(root):
            case = _load(folder)
            if found.setdefault(case.name, case).folder != case.folder:
                raise ManifestError(f"{folder}: there is already a case named {case.name}; rename the folder")
    return tuple(found.values())


def find_case(name: str, cases: Iterable[Case]) -> Case:
    by_name = {case.name: case for case in cases}
    if name not in by_name:
        containing = [known for known in by_name if name and name.lower() in known]
        hint = f"; did you mean {containing[0]}?" if containing else suggestion(name, by_name)
        raise UnknownCaseError(f"there is no case named {name!r}{hint or '; `shmemdoctor cases` lists them'}")
    return by_name[name]


def _shipped() -> Path:
    package = Path(__file__).parents[1]
    return package / "_cases" if (package / "_cases").is_dir() else package.parent / "cases"


def _case_folders(root: Path) -> list[Path]:
    def is_case(folder: Path) -> bool:
        return (folder / _MANIFEST).exists() or (folder / "standalone.py").exists()

    try:
        folders = [root] if is_case(root) else sorted(filter(is_case, root.iterdir()))
    except OSError as error:
        raise UsageError(f"cannot read cases from {root}: {error.strerror}") from None
    if not folders:
        raise UsageError(f"{root} holds no case: a case is a folder with {_MANIFEST} and standalone.py")
    return folders


def _load(folder: Path) -> Case:
    path = folder / _MANIFEST
    manifest = Table(read_toml(path, ManifestError), str(path), ManifestError)
    manifest.require_format(FORMAT)
    tables = ("tolerance", "expect", "reported", "signs")
    manifest.allow_only("format", "kind", "device", "tune", "uses_torch_compile", *_TEXTS, *tables)
    tolerance = manifest.table("tolerance")
    tolerance.allow_only("rtol", "atol")
    case = Case(
        name=folder.resolve().name,
        folder=folder.resolve(),
        kind=manifest.choice("kind", ["triton", "tilelang", "cuda"]),
        title=manifest.get("title", str),
        source=manifest.get("source", str, ""),
        cause=" ".join(manifest.get("cause", str, "").split()),
        fix=" ".join(manifest.get("fix", str, "").split()),
        device=_device(manifest),
        tune=manifest.strings("tune"),
        uses_torch_compile=manifest.get("uses_torch_compile", bool, False),
        rtol=tolerance.get("rtol", float, 1e-2),
        atol=tolerance.get("atol", float, 1e-2),
        expected=tuple(map(_expected, manifest.tables("expect"))),
        signs=_signs(manifest.table("signs")),
        reported=_reported(manifest.table("reported")) if "reported" in manifest.data else None,
    )
    if not case.expected:
        manifest.fail("it needs at least one [[expect]] table")
    if not case.script.is_file():
        manifest.fail(f"there is no {case.script.name} beside it")
    if case.reported and not case.reported_script.is_file():
        manifest.fail("it has a [reported] table, but there is no reported.py beside it")
    return case


def _device(table: Table) -> Device:
    try:
        return find_device(table.get("device", str))
    except UnknownDeviceError as error:
        table.fail(str(error))


def _signs(table: Table) -> Signs:
    table.allow_only("kinds", "kernels", "libraries", "errors", "words")
    libraries, words = (tuple(map(str.lower, table.strings(key))) for key in ("libraries", "words"))
    kinds = table.strings("kinds") or ("shared_memory",)
    return Signs(kinds, table.strings("kernels"), libraries, table.strings("errors"), words)


def _reported(table: Table) -> Reported:
    table.allow_only(*(field.name for field in fields(Reported)))
    lists = {key: table.strings(key) for key in ("packages", "built", "built_with")}
    for requirement in (text for texts in lists.values() for text in texts):
        if not re.fullmatch(rf"[A-Za-z0-9][\w.-]* *{_RANGE}( *, *{_RANGE})*", requirement):
            table.fail(f'{requirement!r} is not a package with a version, such as "einops==0.8.0"')
    if not re.fullmatch(r"(\d+\.\d+(\.\d+)?)?", table.get("triton", str, "")):
        table.fail("'triton' must be one version, such as \"3.4.0\"")
    error, variables = table.get("error", str, ""), table.table("build_environment")
    return Reported(
        device=_device(table),
        triton=table.get("triton", str, ""),
        packages=lists["packages"],
        built=lists["built"],
        built_with=lists["built_with"] or ("setuptools>=70", "wheel>=0.43"),
        build_environment={name: variables.get(name, str) for name in variables.data},
        tune=table.strings("tune"),
        required=None if error else table.get("required", int),
        available=None if error else table.get("available", int),
        error=error,
        way_out=" ".join(table.get("way_out", str, "").split()),
    )


def _expected(table: Table) -> Expected:
    table.allow_only("device", "triton", "verdict", "kernels")
    versions, kernels = table.get("triton", str, ""), table.table("kernels")
    if not re.fullmatch(rf" *({_RANGE}( *, *{_RANGE})*)? *", versions):
        table.fail(f"'triton' must be a range of versions such as \">=3.6,<3.10\", not {versions!r}")
    by_kernel = {name: kernels.choice(name, _VERDICTS) for name in kernels.data}
    return Expected(_device(table), versions, table.choice("verdict", _VERDICTS), by_kernel)
