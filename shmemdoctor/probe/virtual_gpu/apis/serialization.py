"""A tensor that is saved and loaded is on its device again, and is still marked if it was not computed."""

from typing import Any

import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks


def install(patches: Monkeypatches, context: Context) -> None:
    # The file has no room for the marks, so they go to whatever is loaded with the same size.
    saved: dict[int, marks.Origins] = {}

    def tag(storage: Any) -> str | None:
        if origins := marks.origins_of([storage]):
            saved[storage.nbytes()] = saved.get(storage.nbytes(), marks.EXACT) | origins
            message = "the script saves tensors whose values were not computed"
            context.warn("uncomputed-save", message, context.sites.here(), "do not use what it wrote")
        place = marks.first_place([storage])
        return None if place is None else f"cuda:{place}"

    def restore(storage: Any, location: str) -> Any:
        marks.add_origins(storage, saved.get(storage.nbytes(), marks.EXACT))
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
