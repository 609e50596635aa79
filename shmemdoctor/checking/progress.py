"""Defines how a caller follows the work."""

from shmemdoctor.model import Launch, Run


class Progress:
    """The methods do nothing. Override those that you want to hear from."""

    def planned(self, runs: int) -> None:
        """This many more runs will be made."""

    def working(self, what: str) -> None:
        """The work has moved on to this."""

    def watching(self, device: str, kernels: int, quiet_seconds: float) -> None:
        """A program is running. It has launched this many kernels, and nothing new for so long."""

    def failed(self, run: Run, launch: Launch) -> None:
        """A launch fails, and the program has no handler for that. The run holds only this launch so far."""

    def heal_tried(self, run: Run, launch: Launch) -> None:
        """Such a launch now has its `heal`, or in `unhealed` the reason why it has none."""

    def finished(self) -> None:
        """One run is done."""

    def measured(self, run: Run) -> None:
        """A run has its verdict. The report may still add to its fixes."""

    def printed(self, run: str, text: str) -> None:
        """The script of this run printed something."""

    def note(self, text: str) -> None:
        """The user should know this, but it is no part of the report."""
