"""Tells whether a deeper pipeline could change a result, by moving a load ahead of an earlier trip's store."""

from collections.abc import Mapping

from shmemdoctor.languages.triton.workload.parsing import Statement, Value
from shmemdoctor.languages.triton.workload.tallies import LOADS, LOOPS, STORES

_KEEP_MEMORY = ("tt.addptr", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.bitcast", "tt.make_tensor_descriptor")


def may_load_own_stores(loop: Statement, storages: Mapping[Value, int | None]) -> bool:
    """`storages` says which memory each parameter of the kernel points into."""
    inside = [one for block in loop.blocks for one in block.walk()] if loop.name in LOOPS else []
    is_asked_for = "tt.num_stages" in loop.closing or "tt.flatten" in loop.closing
    if not is_asked_for and any(one.name in LOOPS for one in inside):  # only an innermost loop is pipelined unasked
        return False
    if any(one.name.startswith("tt.atomic_") or "pure = false" in one.text for one in inside):
        return True  # it may wait for another program's stores
    loaded, stored = (
        {storages.get(_parameter_of(one.operands[0])) for one in inside if one.name.startswith(names)}
        for names in (LOADS, STORES)
    )
    return bool(loaded and stored and (loaded & stored or None in loaded | stored))


def _parameter_of(pointer: Value) -> Value:
    """Returns something else where the pointer is chosen or loaded."""
    if pointer.start and any(user.name == "tt.addptr" for user in pointer.users):
        return _parameter_of(pointer.start)
    is_kept = pointer.maker is not None and pointer.maker.name in _KEEP_MEMORY
    return _parameter_of(pointer.maker.operands[0]) if pointer.maker and is_kept else pointer
