"""A tensor that is saved and loaded, or sent, is on its device again, and is still marked if it was not computed."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.probe.virtual_gpu.reads import Reads
from shmemdoctor.tensors import marks


def install(patches: Monkeypatches, reads: Reads) -> None:
    # The file has no room for the marks, so they go to whatever is loaded with the same size.
    def tag(storage: Any) -> str | None:
        reads.ledger.add(f"saved {storage.nbytes()}", marks.origins_of([storage]))
        place = marks.first_place([storage])
        return None if place is None else f"cuda:{place}"

    def restore(storage: Any, location: str) -> Any:
        marks.add_origins(storage, reads.ledger.get(f"saved {storage.nbytes()}"))
        if not location.startswith("cuda"):
            return None
        marks.set_place(storage, marks.place_named(location))
        return storage

    def moved(_original: Any, storage: Any, device: Any = "cuda", *_: Any, **__: Any) -> Any:
        place = marks.place_named("cuda" if device is None else device)
        if place == marks.first_place([storage]):
            return storage
        copy = storage.clone()
        marks.set_place(copy, place)
        marks.set_origins(copy, marks.origins_of([storage]))
        return copy

    patches.wrap(torch.UntypedStorage, "cuda", moved)
    patches.wrap(torch.UntypedStorage, "to", moved)
    patches.wrap(torch.UntypedStorage, "cpu", lambda original, storage: moved(original, storage, "cpu"))
    registry = torch.serialization._package_registry
    patches.set(torch.serialization, "_package_registry", [(0, tag, restore), *registry])
    ForkingPickler.register(torch.UntypedStorage, _share)


def _share(storage: Any) -> tuple[Any, ...]:
    """multiprocessing moves a storage to memory that both processes see."""
    rebuild = torch.multiprocessing.reductions.reduce_storage(storage)
    storage._virtual_sent = True
    return _received, (*rebuild, marks.first_place([storage]), marks.origins_of([storage]))


def _received(rebuild: Any, arguments: tuple[Any, ...], place: int | None, origins: marks.Origins) -> Any:
    storage = rebuild(*arguments)
    storage._virtual_sent = True
    marks.set_place(storage, place)
    marks.add_origins(storage, origins)
    return storage
