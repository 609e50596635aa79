"""Lists and clears what the cache folder holds."""

import shutil
from dataclasses import dataclass

from shmemdoctor.errors import ShmemdoctorError
from shmemdoctor.files.footprint_cache import cache_folder
from shmemdoctor.healing import store
from shmemdoctor.runner import machine


@dataclass(frozen=True)
class Stored:
    name: str
    bytes: int


def contents() -> list[Stored]:
    cache = cache_folder()
    measurements = [
        Stored(f"measurements ({folder.name})", machine.size_of(folder)) for folder in cache.glob("footprints-*")
    ]
    installed = sorted(cache.glob("packages/*/*==*"))
    healed = sorted((Stored(_heal_text(built), size) for built, size in store.remembered()), key=lambda one: one.name)
    return [
        *healed,
        *measurements,
        *(Stored(f"{folder.name} ({folder.parent.name})", machine.size_of(folder)) for folder in installed),
    ]


def _heal_text(built: store.Built) -> str:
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
