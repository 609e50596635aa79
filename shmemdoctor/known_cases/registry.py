"""Loads and validates cases. A case is a folder with a manifest and an ordinary GPU script."""

import importlib.util
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

from shmemdoctor.devices import find_device
from shmemdoctor.errors import ManifestError, UnknownCaseError, UsageError, suggestion
from shmemdoctor.languages import abilities_of
from shmemdoctor.model import CaseNote, Device
from shmemdoctor.model.codec import StoredAs, decode_table
from shmemdoctor.store.files import read_toml

FORMAT = 1
_RANGE = r"(?:[=!]= *\d+(?:\.\d+)*\.\*|(?:[=!<>]=|[<>]|~=(?= *\d+\.)) *\d+(?:\.\d+)*(?:(?:\.post|\.dev|rc|a|b)\d+)?)"
_RANGES = rf"{_RANGE}( *, *{_RANGE})*"
_MANIFEST = "case.toml"
_BUILD_TOOLS = ("setuptools>=70", "wheel>=0.43")
_USUAL_KINDS = ("shared_memory",)


def _matching(pattern: str, complaint: str) -> StoredAs:
    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise UsageError(complaint.format(text))
        return text

    return StoredAs(str, checked)


_Verdict = Literal["fits", "fails", "broken"]
_NamedDevice = Annotated[Device, StoredAs(str, find_device)]
_Prose = Annotated[str, StoredAs(str, lambda text: " ".join(text.split()))]
_Lowered = Annotated[str, StoredAs(str, str.lower)]
_Version = Annotated[str, _matching(r"(\d+\.\d+(\.\d+)?)?", "'triton' must be one version, such as \"3.4.0\"")]
_Versions = Annotated[
    str, _matching(rf" *({_RANGES})? *", "'triton' must be a range of versions such as \">=3.6,<3.10\", not {!r}")
]
_Requirement = Annotated[
    str, _matching(rf"[A-Za-z0-9][\w.-]* *{_RANGES}", '{!r} is not a package with a version, such as "einops==0.8.0"')
]


@dataclass(frozen=True)
class Expected:
    device: _NamedDevice
    verdict: _Verdict
    triton: _Versions = ""
    """It holds for these versions, given as a PEP 440 specifier. An empty one means all."""
    kernels: dict[str, _Verdict] = field(default_factory=dict)

    def applies_to(self, triton: str | None) -> bool:
        from packaging.specifiers import SpecifierSet  # slow to import, and `cases` does not need it

        return triton is None or SpecifierSet(self.triton).contains(triton, prereleases=True)


@dataclass(frozen=True)
class Reported:
    """Describes what the reporter had, and saw."""

    device: _NamedDevice
    triton: _Version = ""
    """This is empty where the failure does not depend on Triton."""
    packages: tuple[_Requirement, ...] = ()
    built: tuple[_Requirement, ...] = ()
    """These packages have no wheel, and are built beside the user's torch."""
    built_with: tuple[_Requirement, ...] = ()
    build_environment: dict[str, str] = field(default_factory=dict)
    tune: tuple[str, ...] = ()
    required: int | None = None
    available: int | None = None
    error: str = ""
    way_out: _Prose = ""

    def completed(self) -> "Reported":
        """A reporter saw either an error or two figures."""
        for key in ("required", "available"):
            if not self.error and getattr(self, key) is None:
                raise UsageError(f"{key!r} is missing")
        return replace(self, built_with=self.built_with or _BUILD_TOOLS)


@dataclass(frozen=True)
class Signs:
    """Describes how `explain` knows the case in a log."""

    kinds: Annotated[tuple[str, ...], StoredAs(tuple[str, ...], lambda kinds: kinds or _USUAL_KINDS)] = _USUAL_KINDS
    kernels: tuple[str, ...] = ()
    libraries: tuple[_Lowered, ...] = ()
    errors: tuple[str, ...] = ()
    """These names in `TOPICS` of explaining/known_errors.py match a case that is about an error, in any kernel."""
    words: tuple[_Lowered, ...] = ()
    """One of these words, if the case lists any, must also be in or near the error."""


@dataclass(frozen=True)
class _Tolerance:
    rtol: float = 1e-2
    atol: float = 1e-2


@dataclass(frozen=True, kw_only=True)
class _Manifest:
    format: int
    kind: Literal["triton", "tilelang", "cuda"]
    title: str
    source: str = ""
    cause: _Prose = ""
    fix: _Prose = ""
    device: _NamedDevice
    """This device shows the failure."""
    tune: tuple[str, ...] = ()
    uses_torch_compile: bool = False
    tolerance: _Tolerance = _Tolerance()
    expected: tuple[Expected, ...] = field(default=(), metadata={"key": "expect"})
    signs: Signs = Signs()
    reported: Annotated[Reported | None, StoredAs(Reported, Reported.completed)] = None


@dataclass(frozen=True, kw_only=True)
class Case(_Manifest):
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def rtol(self) -> float:
        return self.tolerance.rtol

    @property
    def atol(self) -> float:
        return self.tolerance.atol

    @property
    def reported_script(self) -> Path:
        return self.folder / "reported.py"

    @property
    def lacks_library(self) -> bool:
        return self.kind == "tilelang" and importlib.util.find_spec("tilelang") is None

    def is_measured_on(self, device: Device) -> bool:
        """CUDA C++ is no kernel language, and says for itself where it cannot run."""
        return self.kind == "cuda" or device.vendor in abilities_of(self.kind).measured_on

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
    document = read_toml(path, ManifestError)
    reported = document.get("reported")
    if isinstance(reported, dict) and reported.get("error"):  # a crash has no figures, whatever stands in their place
        reported.pop("required", None)
        reported.pop("available", None)
    manifest = decode_table(_Manifest, document, str(path), newest_format=FORMAT, error=ManifestError)
    case = Case(folder=folder.resolve(), **vars(manifest))
    if not case.expected:
        raise ManifestError(f"{path}: it needs at least one [[expect]] table")
    if not case.script.is_file():
        raise ManifestError(f"{path}: there is no {case.script.name} beside it")
    if case.reported and not case.reported_script.is_file():
        raise ManifestError(f"{path}: it has a [reported] table, but there is no reported.py beside it")
    return case
