"""Builds a run's list of tests from the events of its suite."""

from collections.abc import Collection, Iterator, Sequence

from shmemdoctor.model import Launch, Notice, SuiteItem
from shmemdoctor.protocol import Collected, LaunchInTest, SuiteEvent


class SuiteAssembly:
    """Everything comes out in the order of collection, however the workers shared the tests."""

    def __init__(self) -> None:
        self._order: dict[str, int] = {}
        self._ended: dict[str, SuiteItem] = {}
        self._ties: dict[int, set[LaunchInTest]] = {}

    def take(self, event: SuiteEvent) -> None:
        if isinstance(event, LaunchInTest):
            self._ties.setdefault(event.index, set()).add(event)
            return
        for test in event.tests if isinstance(event, Collected) else (event.item.id,):
            self._order.setdefault(test, len(self._order))
        if not isinstance(event, Collected):
            self._ended[event.item.id] = event.item

    @property
    def progress(self) -> tuple[int, int]:
        return len(self._ended), len(self._order)

    def items(self) -> tuple[SuiteItem, ...]:
        return tuple(self._ended.get(test) or SuiteItem(test, "stopped") for test in self._order)

    def tests_of(self, index: int) -> tuple[str, ...]:
        return tuple(sorted({tie.test for tie in self._ties.get(index, ()) if tie.test}, key=self._position))

    def only_tries(self, index: int) -> bool:
        """Tells whether every test that makes the launch is ready for it to overflow, and then runs to its end."""
        ends = [self._ended[test].end if test in self._ended else None for test in self.tests_of(index)]
        return index in self._ties and all(tie.tentative for tie in self._ties[index]) and set(ends) <= {"finished"}

    def in_order(self, launches: Sequence[Launch]) -> tuple[Launch, ...]:
        return tuple(sorted(launches, key=lambda launch: self._position(launch.tests[0]) if launch.tests else -1))

    def gaps(self, known: Sequence[Notice], found: Collection[int]) -> Iterator[Notice]:
        """Yields a gap for whatever a dead worker took with it."""
        explained = {test for gap in known for test in gap.tests}
        if lost := tuple(item.id for item in self.items() if item.end == "stopped" and item.id not in explained):
            yield Notice("test-stopped", "the test did not run to its end", tests=lost)
        for index in self._ties.keys() - set(found):
            yield Notice("tool-fault", "a launch was lost with the process that made it", tests=self.tests_of(index))

    def _position(self, test: str) -> int:
        return self._order.get(test, len(self._order))
