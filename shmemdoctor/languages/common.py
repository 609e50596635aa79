"""Holds what the languages do alike: outlines, cache keys and the values of knobs."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from shmemdoctor._version import __version__
from shmemdoctor.analysis.space import Knob
from shmemdoctor.languages.interface import CapturedLaunch, LaunchSink
from shmemdoctor.model import Config, Device, Launch, Setting
from shmemdoctor.source.sites import Sites
from shmemdoctor.system.digests import digest

MIN_TILE = 16  # the least that tl.dot takes on every Triton


def outline_of(launch: CapturedLaunch, site: str, configs: Iterable[Config], device: Device) -> Launch:
    """Returns the part of an outline that every language has."""
    return Launch(
        launch.name,
        site,
        "incomplete",
        available=device.shared_memory,
        configs=tuple(configs),
        language=launch.language,
    )


def signature_of(argument_types: object) -> str:
    """Returns the short digest that tells a kernel's launches apart. Baselines store it."""
    return digest(str(argument_types))[:8]


def cache_key(*parts: object) -> str:
    """Returns the key of a compilation whose footprint depends on these parts, and on this tool."""
    return digest("\n".join(map(str, (__version__, *parts))))


def listed_values(bases: Sequence[Setting]) -> dict[str, set[int]]:
    """Returns the positive integers that the author's configs give each name."""
    values: dict[str, set[int]] = {}
    for base in bases:
        for name, value in base.items():
            if type(value) is int and value > 0:
                values.setdefault(name, set()).add(value)
    return values


def halvings(listed: set[int], floor: int) -> tuple[int, ...]:
    """Returns the values in ascending order, with their exact halves, quarters and so on down to `floor`."""
    values = set(listed)
    for value in listed:
        while value % 2 == 0 and value // 2 >= floor:
            value //= 2
            values.add(value)
    return tuple(sorted(values))


def named_tile_knob(name: str, listed: set[int]) -> Knob:
    """A tile that the user names may go below the usual least, if the author has gone there too."""
    floor = MIN_TILE if min(listed) >= MIN_TILE else 1
    return Knob(name, "tile", halvings(listed, floor))


def stages_knob(name: str, listed: set[int]) -> Knob:
    return Knob(name, "stages", tuple(range(1, max(listed) + 1)))


def report_use_of_winner(sink: LaunchSink, sites: Sites, use: str) -> None:
    """Leaves the gap for a program that depends on which config an autotuner finds fastest, since none is timed."""
    sink.gap("decided-by-timing", f"the program {use}", sites.here(), "check it with one config at a time")


@contextlib.contextmanager
def assigned(owner: object, **values: object) -> Iterator[None]:
    """Gives attributes, such as those of a thread's state, these values within the block."""
    before = {name: getattr(owner, name) for name in values}
    for name, value in values.items():  # Dynamo traces through here, and cannot follow a change of `vars(owner)`
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
