"""Works out why a launch needs what it needs, from measurements of that kernel. docs/causes.md has the codes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shmemdoctor.analysis.space import Kind
from shmemdoctor.model import Buffer, Cause, Device, Launch

_OPERANDS = ("pipelined_load", "dot_operand")


@dataclass(frozen=True)
class KnobStep:
    """Describes the need with one knob turned one step."""

    knob: str
    kind: Kind
    written: int
    value: int
    shared: int


@dataclass(frozen=True)
class Observations:
    steps: tuple[KnobStep, ...] = ()
    unaligned: int | None = None
    """This is the need if nothing were known to be aligned."""
    narrowed: tuple[str, ...] = ()
    narrow_need: int | None = None
    """This is the least config's need with those fp32 arguments in 16 bits."""
    roomier: tuple[tuple[str, int], ...] = ()
    """The least config fits on these devices, with this need."""
    untried: tuple[str, ...] = ()
    """These look like tiles, and were not searched."""
    unsearched: str = ""


def causes_of(launch: Launch, observed: Observations, device: Device) -> Iterator[Cause]:
    if launch.resource != "shared_memory" or launch.required is None:
        return
    if len(launch.configs) > 1:
        least = min(config.shared for config in launch.configs if config.shared is not None)
        rest = f"the smallest needs {least} B" if least < launch.required else "no other needs less"
        message = f"none of the {len(launch.configs)} configs fits; the error is about the first, and {rest}"
        yield Cause("first-config", message)
    yield from _storage(launch, device)
    yield from _knobs(launch, observed.steps, launch.required)
    is_pipelined = any(buffer.kind == "pipelined_load" for buffer in launch.buffers)
    if is_pipelined and observed.unaligned is not None and observed.unaligned < launch.required:
        yield Cause(
            "alignment",
            "pointers and sizes that are multiples of 16 let the compiler pipeline these loads; "
            f"with unaligned ones it needs {observed.unaligned} B, so another shape can pass where this one fails",
        )
    if observed.narrow_need is not None:
        enough = observed.narrow_need <= device.shared_memory
        config = " in the smallest config" if len(launch.configs) > 1 else ""
        yield Cause(
            "half-precision-fits" if enough else "half-precision-does-not-fit",
            f"with {', '.join(observed.narrowed)} in 16 bits it needs {observed.narrow_need} B{config}, "
            f"which {'fits' if enough else 'is still too much'}",
        )
    if observed.unsearched:
        yield Cause("unsearched", observed.unsearched)
    if observed.untried:
        options = " ".join(f"--tune {name}" for name in observed.untried)
        yield Cause(
            "untried-tiles",
            f"its buffers shrink with {', '.join(observed.untried)}, which was not searched. "
            f"If the result does not depend on that, check again with {options}",
        )
    if observed.roomier:
        needs = ", ".join(f"{name} ({shared} B)" for name, shared in observed.roomier)
        yield Cause("fits-elsewhere", f"with its own setting, this launch has room on {needs}")


def with_next_failures(launches: Sequence[Launch]) -> tuple[Launch, ...]:
    """Tells each failure which one comes next, since a real run stops at the first and hides the others."""
    result, following = [], None
    for launch in reversed(launches):
        if launch.verdict == "fails" and following and not _share_a_fix(launch, following):
            cause = Cause("fails-next", f"once this is fixed, {following.kernel} fails next")
            launch = replace(launch, causes=(*launch.causes, cause))
        if launch.verdict in ("fails", "broken"):
            following = launch
        result.append(launch)
    return tuple(reversed(result))


def _share_a_fix(one: Launch, other: Launch) -> bool:
    """One set of options serves all kernels of a call of flex attention."""
    calls = one.option_calls
    return any(keyword == "kernel_options" for keyword, _ in calls) and calls == other.option_calls


def _storage(launch: Launch, device: Device) -> Iterator[Cause]:
    # Two loops, one after the other, use the same space: count it once.
    copied: list[Buffer] = []
    for buffer in launch.buffers:
        is_clear = not copied or buffer.offset >= copied[-1].offset + copied[-1].size
        if buffer.kind == "pipelined_load" and buffer.copies > 1 and is_clear:
            copied.append(buffer)
    if copied:
        counts = " or ".join(map(str, sorted({buffer.copies for buffer in copied})))
        total, single = sum(buffer.size for buffer in copied), sum(buffer.size // buffer.copies for buffer in copied)
        yield Cause(
            "pipeline-copies",
            f"the pipeline keeps {counts} copies of what it loads: {total} B, for tiles of {single} B",
        )
    large = [buffer for buffer in launch.buffers if buffer.size * 10 >= (launch.required or 0)]
    if widened := next((buffer for buffer in launch.buffers if buffer.widened_from), None):
        yield Cause(
            "widened-operands",
            f"this Triton uses no tensor cores for this product on {device.arch}, "
            f"so its {widened.widened_from} operands are stored as {widened.dtype}",
        )
    elif any(buffer.kind in _OPERANDS and buffer.dtype == "fp32" for buffer in large):
        yield Cause("fp32", "the tiles are fp32, twice the size of fp16 or bf16 ones")


def _knobs(launch: Launch, steps: Sequence[KnobStep], required: int) -> Iterator[Cause]:
    refused = {name: one for one in launch.rejected if len(one.changed_from) == 1 for name in one.changed_from}
    fixed = {name for fix in (launch.closest, launch.smallest) if fix for name in fix.changed_from}
    moving = sorted((step for step in steps if step.shared != required), key=lambda step: step.shared)
    stuck = [step for step in moving if step.knob in refused and step.knob not in fixed and step.shared < required]
    for step in stuck:
        saving = f"{step.knob}={step.written} accounts for {required - step.shared} B at one halving"
        if refused[step.knob].fixed_grid:
            yield Cause("fixed-grid", f"{saving}, but it is more than a tile, and the grid depends on it")
        else:
            yield Cause("untileable-dimension", f"{saving}, but it cannot be tiled")
    if free := [step for step in moving if step not in stuck]:
        effects = (
            f"{step.knob} {step.written} → {step.value} {'saves' if step.shared < required else 'adds'} "
            f"{abs(step.shared - required)} B"
            for step in free
        )
        yield Cause("knob-effect", "; ".join(effects))
    if inert := [f"{step.knob} {step.written} → {step.value}" for step in steps if step.shared == required]:
        yield Cause("knob-no-effect", f"no memory is saved by {' or by '.join(inert)}")


def completed(buffers: Sequence[Buffer], total: int) -> tuple[Buffer, ...]:
    """Sorts the buffers and marks overlaps. One whose size is unknown (0) or impossible is shown as unattributed."""
    placed = []
    for buffer in buffers:
        if 0 < buffer.size <= total - buffer.offset:
            placed.append(buffer)
        elif buffer.offset < total:
            end = min((other.offset for other in buffers if other.offset > buffer.offset), default=total)
            placed.append(Buffer(buffer.offset, end - buffer.offset, "unattributed", buffer.source, code=buffer.code))
    extent = max((buffer.offset + buffer.size for buffer in placed), default=0)
    if extent < total:
        placed.append(Buffer(extent, total - extent, "unattributed"))
    distinct = sorted(dict.fromkeys(placed), key=lambda buffer: (buffer.offset, -buffer.size))
    return tuple(
        replace(buffer, shares_space=any(other is not buffer and _overlap(buffer, other) for other in distinct))
        for buffer in distinct
    )


def _overlap(one: Buffer, other: Buffer) -> bool:
    return one.offset < other.offset + other.size and other.offset < one.offset + one.size
