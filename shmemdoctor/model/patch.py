"""Describes how an edit fares at other arguments than its launch's, and the patch that is written from that."""

from dataclasses import dataclass
from typing import Literal

from shmemdoctor.model.fix import Edit, Fix
from shmemdoctor.model.footprint import Setting

ArgumentKind = Literal["length", "width", "tile", "flag", "dtype"]
OTHER = "another value"  # in a variation, it stands for values that cannot be made up


@dataclass(frozen=True)
class Variation:
    """Describes a launch with some arguments changed.

    A length or a stride sizes no tensor inside the kernel. A tile and a width do, and only a tile is counted by the
    grid or a loop. A flag chooses the code that runs.
    """

    kind: ArgumentKind
    values: Setting
    """A tensor is given as its dtype. A flag is followed by the dtypes without which it does not compile."""
    is_safe: bool = True
    """Says whether the kernel's code shows as much for the edit here as at the launch itself."""
    shared: int | None = None
    """This is the need with the edit."""
    fits: bool | None = None
    """Says whether it fits with the edit. This is None where it was not measured, as is the next."""
    fits_as_written: bool | None = None
    """Unless a length is what varies, this is true only if it also fits at other lengths."""

    @property
    def varied(self) -> list[str]:
        """Returns the arguments by which a patch can tell it. Of tensors that change together, one is enough."""
        is_typed = any(str(value).startswith("torch.") for value in self.values.values())
        return list(self.values)[:1] if is_typed else list(self.values)


@dataclass(frozen=True)
class Survey:
    """Holds the edit that a patch makes of a launch, and what is known of the launches around it."""

    fix: Fix
    arguments: Setting
    """These are the launch's own values for all that was varied or turned."""
    tensors: tuple[str, ...] = ()
    """These arguments are tensors, and the kernel does not ask whether they are."""
    variations: tuple[Variation, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """Describes what the patched code does with a launch that the program did not make."""

    kind: ArgumentKind
    values: Setting
    is_changed: bool
    """Says whether the patch changes its setting."""
    fits: bool | None
    """This is None where it was not measured. The compiler was stopped once it had allocated memory."""
    shared: int | None = None


@dataclass(frozen=True)
class Patched:
    """Describes one change that a patch makes, on the GPUs that share it."""

    kernel: str
    site: str
    devices: tuple[str, ...]
    change: Setting
    was: Setting
    conditions: tuple[str, ...] = ()
    """Besides the GPU, the patch tests these."""
    doubt: str = ""
    """The edit computes the same, unless what this names happens."""
    outcomes: tuple[Outcome, ...] = ()
    adds_config: bool = False
    """Says whether it gives an autotuner one more config. The outcomes are then those of that config alone."""
    unused_query: str = ""
    """The package has this function to ask for the GPU, and the program did not pass with it."""


@dataclass(frozen=True)
class Unpatched:
    """Describes a kernel that a patch leaves out, with the edits in words."""

    kernel: str
    reason: str
    edits: tuple[Edit, ...] = ()


@dataclass(frozen=True)
class Patch:
    file: str
    root: str
    """It is applied in this folder. An empty text stands for the working folder."""
    kernels: tuple[str, ...]
    """If it has none, the file was not written."""
    left: tuple[Unpatched, ...] = ()
    changes: tuple[Patched, ...] = ()
