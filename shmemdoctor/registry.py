"""Loads and validates cases. A case is a folder with a manifest and an ordinary GPU script."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from shmemdoctor.devices import find_device
from shmemdoctor.errors import ManifestError, UnknownCaseError, UnknownDeviceError, UsageError
from shmemdoctor.model import CaseNote, Device
from shmemdoctor.tables import Table
from shmemdoctor.textfiles import read_toml, suggestion

FORMAT = 1
_MANIFEST = "case.toml"
_VERDICTS = ("fits", "fails", "broken")


@dataclass(frozen=True)
class Expected:
    device: Device
    triton: str
    """The versions that it holds for, as a PEP 440 specifier. Empty for all."""
    verdict: str
    kernels: dict[str, str]

    def applies_to(self, triton: str | None) -> bool:
        return triton is None or SpecifierSet(self.triton).contains(triton, prereleases=True)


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
    """The one that shows the failure."""
    tune: tuple[str, ...]
    rtol: float
    atol: float
    expected: tuple[Expected, ...]

    @property
    def script(self) -> Path:
        return self.folder / "standalone.py"

    @property
    def note(self) -> CaseNote:
        return CaseNote(self.name, self.title, self.source, self.cause, self.fix)


def load_cases(folders: Iterable[str | Path] = ()) -> tuple[Case, ...]:
    """The cases that ship with the tool, then those in `folders`. Each is one case, or a folder of them."""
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
    package = Path(__file__).parent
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
    manifest.allow_only("format", "kind", "title", "source", "cause", "fix", "device", "tune", "tolerance", "expect")
    tolerance = manifest.table("tolerance")
    tolerance.allow_only("rtol", "atol")
    case = Case(
        name=folder.resolve().name,
        folder=folder.resolve(),
        kind=manifest.choice("kind", ["triton"]),
        title=manifest.get("title", str),
        source=manifest.get("source", str, ""),
        cause=" ".join(manifest.get("cause", str, "").split()),
        fix=" ".join(manifest.get("fix", str, "").split()),
        device=_device(manifest),
        tune=manifest.strings("tune"),
        rtol=tolerance.get("rtol", float, 1e-2),
        atol=tolerance.get("atol", float, 1e-2),
        expected=tuple(map(_expected, manifest.tables("expect"))),
    )
    if not case.expected:
        manifest.fail("it needs at least one [[expect]] table")
    if not case.script.is_file():
        manifest.fail(f"there is no {case.script.name} beside it")
    return case


def _device(table: Table) -> Device:
    try:
        return find_device(table.get("device", str))
    except UnknownDeviceError as error:
        table.fail(str(error))


def _expected(table: Table) -> Expected:
    table.allow_only("device", "triton", "verdict", "kernels")
    versions, kernels = table.get("triton", str, ""), table.table("kernels")
    try:
        SpecifierSet(versions)
    except InvalidSpecifier:
        table.fail(f"'triton' must be a range of versions such as \">=3.6,<3.10\", not {versions!r}")
    by_kernel = {name: kernels.choice(name, _VERDICTS) for name in kernels.data}
    return Expected(_device(table), versions, table.choice("verdict", _VERDICTS), by_kernel)
