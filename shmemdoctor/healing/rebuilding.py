"""Gives a kernel of Triton's the binary that works, if the healer wants that. The builder is loaded for the first."""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from shmemdoctor.healing import grids, kernels, telling
from shmemdoctor.healing.healer import ASSEMBLERS, Healer, sparing, tell_started
from shmemdoctor.healing.room import UnhealableError
from shmemdoctor.healing.telling import Message
from shmemdoctor.system import debug

if TYPE_CHECKING:
    from shmemdoctor.healing.lowering import FirstIr
    from shmemdoctor.healing.remembered import Built

Load = Callable[[Any], None]
"""This is Triton's own way to load a kernel."""


class Origin(NamedTuple):
    """Holds a kernel as it was written. A healed one keeps this, since a later grid may need it built once more."""

    program: "FirstIr"
    is_broken: bool = False


class Found(NamedTuple):
    built: "Built"
    origin: Origin
    is_remembered: bool


def load(healer: Healer, kernel: Any, own_load: Load) -> None:
    """Loads a kernel, with another binary if it needs one. Only the driver tells whether its registers are too many."""
    room = kernels.current_room()
    if not kernels.excess_of(kernel, room):
        try:
            own_load(kernel)
        except kernels.OutOfResources:
            if not kernels.excess_of(kernel, room):
                raise
    if kernels.excess_of(kernel, room):
        with healer.lock:
            excess = kernels.excess_of(kernel, room)  # another thread may have healed it meanwhile
            if excess and not _load_healed(healer, kernel, excess, own_load):
                _refuse(kernel, excess, own_load)
                return
    _watch_grids(healer, kernel, own_load)


def recompile(healer: Healer, source: Any, target: Any, options: dict[str, Any], error: Exception) -> Any:
    """Returns a kernel with fewer stages in place of one that has failed in the backend, or None."""
    name, kind = kernels.name_of(source), type(error).__name__
    # Triton's own autotuner skips a config for an error of ptxas, and ends at any other.
    is_skipped = healer.is_on_trial() and (kind == "PTXASError" or not healer.thread.is_choosing)
    if is_skipped or not healer.wants(name, kind):
        return None

    def origin() -> Origin:
        from shmemdoctor.healing.lowering import FirstIr

        return Origin(FirstIr.of_source(source, target, options), is_broken=True)

    found = _find(healer, name, f"does not compile ({telling.brief(error)})", origin)
    if found is None:
        return None
    _announce(healer, name, found)
    kernel = kernels.new_kernel(source, target, found.built)
    kernel.healed_from = found.origin
    return kernel


def lacks_dtype(healer: Healer, source: Any, error: Exception) -> bool:
    """Tells whether the GPU lacks a dtype of the kernel. Unless something goes on without it, the user is told."""
    from shmemdoctor.model.dtypes import missing_dtype
    from shmemdoctor.source.catching import tries_another_way

    cause: BaseException = error
    while cause.__cause__:  # Triton wraps an error once for each function that it passes through
        cause = cause.__cause__
    dtype = missing_dtype(str(cause))
    if dtype is None:
        return False
    name = kernels.name_of(source)
    with sparing(name):
        is_fatal = not (healer.is_dispensable() or tries_another_way(type(error).__name__))
        if is_fatal and healer.policy.covers(healer.policy_name(name)):
            telling.say_once(Message.LACKS_DTYPE.text(kernel=name, reason=dtype.reason, advice=dtype.advice))
    return True


def folded(
    healer: Healer, name: str, kernel: Callable[[], Any], grid: tuple[int, ...], load_: Callable[["Built"], Any]
) -> Any:
    """Returns what `load_` makes of the binary for a long grid, or None. `kernel` gives the compiled kernel."""
    if not healer.wants_launch(name):
        return None
    trouble = f"has the grid {grid}, which is too long on axis {grids.long_axis(grid)}"
    found = _find(healer, name, trouble, lambda: _origin_of(kernel()), grid)
    return found and _loaded(healer, name, found, load_)


def _load_healed(healer: Healer, kernel: Any, excess: kernels.Excess, own_load: Load) -> bool:
    name, trouble = kernels.name_of(kernel.src), kernels.trouble_of(kernel, excess)
    if excess.is_met_at_launch:
        is_wanted = healer.wants_launch(name)
    elif healer.is_on_trial():
        healer.thread.skipped = kernel.metadata.shared
        debug.log("search", f"a config that {trouble} is left to its autotuner")
        return False
    else:
        is_wanted = healer.wants(name, "OutOfResources")
    found = _find(healer, name, trouble, functools.partial(_origin_of, kernel)) if is_wanted else None
    twin = found and _loaded(healer, name, found, functools.partial(_loaded_twin, kernel, own_load))
    if not (found and twin):
        return False
    twin.healed_from = found.origin
    kernel.__dict__, twin.__dict__ = vars(twin), vars(kernel)  # the twin unloads what was refused
    return True


def _loaded_twin(kernel: Any, own_load: Load, built: "Built") -> Any:
    twin = kernels.unloaded_copy(kernel)
    code = getattr(kernel, "so_far", kernel).asm
    vars(twin).setdefault("metadata_group", {})  # an unfinished kernel has no files
    vars(twin).update(kernels.fields_with(built, kernel.metadata.target, code))
    own_load(twin)
    return twin


def _loaded(healer: Healer, name: str, found: Found, load_: Callable[["Built"], Any]) -> Any:
    try:
        loaded = load_(found.built)
    except (RuntimeError, kernels.OutOfResources) as error:  # the driver's, as when the swap space finds no memory
        space = f", with {found.built.heal.space} B of swap space," if found.built.heal.space else ""
        telling.gave_up(name, f"its new binary{space} could not be loaded ({error})")
        return None
    _announce(healer, name, found)
    return loaded


def _watch_grids(healer: Healer, kernel: Any, own_load: Load) -> None:
    owner = weakref.ref(kernel)  # a cycle would keep its binary loaded

    def load_folded(built: "Built") -> grids.Launch:
        twin = _loaded_twin(owner(), own_load, built)
        launcher = vars(twin)[kernels.LAUNCHER]

        def launch(x: int, y: int, z: int, stream: Any, _function: Any, _metadata: Any, *others: Any) -> Any:
            return launcher(x, y, z, stream, twin.function, twin.packed_metadata, *others)

        return launch

    backend, name = kernel.metadata.target.backend, kernels.name_of(kernel.src)
    if backend in grids.LONGEST_AXIS:
        folds = grids.Folds(backend, lambda grid: owner() and folded(healer, name, owner, grid, load_folded))
        vars(kernel)[kernels.LAUNCHER] = folds.around(vars(kernel)[kernels.LAUNCHER])
    kernel.is_watched = True


def _origin_of(kernel: Any) -> Origin:
    from shmemdoctor.healing.lowering import FirstIr

    return getattr(kernel, "healed_from", None) or Origin(FirstIr.of_kernel(kernel))


def _find(
    healer: Healer, name: str, trouble: str, read: Callable[[], Origin], grid: tuple[int, ...] = ()
) -> Found | None:
    """Recalls the heal or builds it. If there is none, the user has been told why."""
    with healer.lock, sparing(name):
        from shmemdoctor.healing import building, remembered

        key = None
        try:
            origin = program, is_broken = read()
            room, prefer = kernels.current_room(), healer.policy.prefer
            key = remembered.key_of(
                program.identity, ASSEMBLERS, room, prefer == "smallest", is_broken, grids.kind_of(grid)
            )
            if key in healer.hopeless:
                debug.log("search", f"healing {name} has failed before, and is not tried again")
                return None
            tell_started(name, trouble)
            built = remembered.recall(key) if healer.remembers else None
            debug.log("search", f"the heal of {name} is {'remembered' if built else 'to be built'} as {key}")
            if built:
                return Found(built, origin, is_remembered=True)
            built = building.build(program, room, prefer, is_broken=is_broken, grid=grid)
        except UnhealableError as error:
            healer.hopeless.add(key)
            telling.gave_up(name, str(error))
            return None
        if healer.remembers:
            remembered.remember(key, built)
        return Found(built, origin, is_remembered=False)
    return None


def _announce(healer: Healer, kernel: str, found: Found) -> None:
    healer.thread.assembly = found.built.assembly
    healer.announce(kernel, found.built.heal, is_remembered=found.is_remembered)


def _refuse(kernel: Any, excess: kernels.Excess, own_load: Load) -> None:
    """Raises Triton's own error. From 3.5 the kernel would raise that for good, though a later load may be healed."""
    if excess.is_met_at_launch:
        return
    try:
        # Triton would finish an unfinished kernel to make its launcher, and does not look again at a loaded one.
        if hasattr(kernel, "so_far") or kernel.module is not None:
            raise kernels.OutOfResources(excess.required, excess.available, excess.resource)
        own_load(kernel)
    finally:
        vars(kernel)["_run"] = None
