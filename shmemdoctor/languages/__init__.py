"""Lists the kernel languages, and what the tool can do in each.

A language is a package and a name in `NAMES`. Its `__init__.py` declares `ABILITIES`, and imports nothing heavy, since
reports and `explain` read it. Its `language.py` defines `LANGUAGE`, and is loaded only beside a program.
"""

import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shmemdoctor.languages.interface import Language
    from shmemdoctor.model import Launch
    from shmemdoctor.model.device import Vendor

# A language that generates another's kernels comes after it, so that it is the first to see a launch.
NAMES = ("triton", "inductor", "helion", "tilelang", "cute")
SELF_TEST = Path(__file__).parent / "triton" / "self_test.py"


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """Says what the tool can do with the kernels of one language. By default it can do nothing."""

    title: str
    libraries: tuple[str, ...] = ()
    """A program that imports one of these modules uses the language."""
    compiles_with_triton: bool = False
    measured_on: "tuple[Vendor, ...]" = ()
    overflow_prefix: str = ""
    """The language puts this before Triton's own error."""
    by_hand: str = ""
    """This advice tells a user how to make a kernel need less shared memory."""

    fewer_stages_on: "tuple[Vendor, ...]" = ()
    """`run` heals a kernel on these vendors' GPUs by lowering its stages."""
    swap_on: "tuple[Vendor, ...]" = ()
    """`run` heals a kernel on these vendors' GPUs by swap."""
    folds_grids_on: "tuple[Vendor, ...]" = ()
    """`run` heals a grid that is too long on its second or third axis on these vendors' GPUs."""
    caps_registers_on: "tuple[Vendor, ...]" = ()
    """`run` heals a block of at most 1,024 threads that needs too many registers on these vendors' GPUs."""
    heals_tensor_memory: bool = False
    """`run` heals too much tensor memory, with fewer stages or else with older matrix instructions."""
    healing_hooks: Mapping[str, str] = field(default_factory=dict)
    """Once the program imports a key, `run` calls that `module:function` with its patches and its healer."""

    searches_edits: bool = False
    tests_edits: bool = False
    """An edit of a tile is compared with the original on the CPU."""
    ranks_edits: bool = False
    """Edits are ranked by their speed."""
    why_unranked: str = "only the speed of kernels in Triton and Helion is modelled"
    stores_edits: bool = False
    """`--write-fixes` stores an edit, and `run --fixes` applies it."""
    patches_edits: bool = False
    """`--write-patch` writes an edit as a diff."""
    why_unpatched: str = "only Triton's own kernels are patched"
    edits_are_options: bool = False
    """An edit is an option of a code generator. Only compiling the program again confirms it, for that one device.

    So `--execute` launches no such edit, and the search offers no other choice beside `closest`.
    """

    executes: bool = False
    """`check --execute` launches its kernels on the local GPU."""
    runs_as_device: bool = False
    """With `--device`, the local GPU runs its kernels as those of another."""

    def is_healed_on(self, vendor: "Vendor") -> bool:
        return vendor in self.fewer_stages_on or vendor in self.swap_on


@functools.cache
def all_abilities() -> Mapping[str, Abilities]:
    return {name: importlib.import_module(f"{__name__}.{name}").ABILITIES for name in NAMES}


def abilities_of(name: str) -> Abilities:
    """Returns no abilities for a name that is not in `NAMES`, such as "cuda"."""
    return all_abilities().get(name) or Abilities(title=name)


def abilities_for(launch: "Launch") -> Abilities:
    """Returns the abilities that serve a launch. In a report, one that Inductor makes has the language "triton"."""
    return abilities_of("inductor" if launch.generated else launch.language)


def load_all() -> "dict[str, Language]":
    return {name: importlib.import_module(f"{__name__}.{name}.language").LANGUAGE for name in NAMES}
